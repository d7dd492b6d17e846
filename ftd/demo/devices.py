"""Gives each of the demo's hosts a device, and picks the backend that can connect them."""

import subprocess
import sys
from typing import NamedTuple

from ftd.errors import FtdError

MAX_HOSTS = 4  # that train at one time
PROBE_S = 180
# In a process of its own, so that the demo itself holds no memory on a card.
_PROBE = """
import sys, torch
if not torch.backends.cuda.is_built():
    sys.exit(f"torch {torch.__version__} was built without CUDA")
(torch.ones(1, device="cuda") + 1).item()
print(torch.cuda.device_count())
"""


class Devices(NamedTuple):
    """The CPU, or the GPUs that the demo can see."""

    gpus: int = 0

    @property
    def backend(self) -> str:
        """NCCL refuses two ranks on one card."""
        return "nccl" if self.gpus >= MAX_HOSTS else "gloo"

    @property
    def recovers_in_place(self) -> bool:
        return self.backend == "gloo"

    @property
    def variables(self) -> dict[str, str]:
        if not self.gpus:
            return {"CUDA_VISIBLE_DEVICES": ""}
        return {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

    @property
    def description(self) -> str:
        if self.backend == "nccl":
            return "with a GPU each and NCCL"
        return "which share one GPU through gloo" if self.gpus else "on the CPU"

    def options(self, seat: int) -> list[str]:
        """Returns the script's options for one of the `MAX_HOSTS` hosts that train together."""
        device = f"cuda:{seat if self.backend == 'nccl' else 0}" if self.gpus else "cpu"
        return ["--device", device, "--backend", self.backend]


CPU = Devices()


def find_gpus() -> Devices:
    """Raises `FtdError` unless torch can compute on a GPU."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", _PROBE], capture_output=True, text=True, timeout=PROBE_S
        )
    except subprocess.TimeoutExpired:
        problem = f"CUDA did not start in {PROBE_S} s"
    else:
        if done.returncode == 0:
            return Devices(int(done.stdout.split()[-1]))
        lines = done.stderr.strip().splitlines() or [f"torch exited with {done.returncode}"]
        # Lines of advice follow a CUDA error.
        problem = next((line for line in reversed(lines) if "Error: " in line), lines[-1])
    raise FtdError(
        f"The demo cannot use a GPU: {problem.rstrip('.')}. "
        "Check torch's build, `nvidia-smi` and CUDA_VISIBLE_DEVICES, or leave out --device cuda."
    )
