import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
FTD_RUN = [sys.executable, "-m", "ftd", "run"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def isolate(cluster):
    """Without the caller's settings, and with names resolved by site/sitecustomize.py."""
    for name in list(cluster.env):
        if name.startswith(("PET_", "TORCH", "OMP_", "CUDA_", "SLURM_")):
            del cluster.env[name]
    path = [Path(__file__).with_name("site"), ROOT, cluster.folder / "plugins"]
    cluster.env["PYTHONPATH"] = os.pathsep.join(map(str, path))
    return cluster


def write(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
