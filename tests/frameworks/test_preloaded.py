"""The integrations' frameworks are preloaded unasked, and are right in each trainer."""

import json

from tests.launcher.torchrun.support import FTD_RUN, write

FILES = {
    "parts.py": """
import transformers
from transformers import AutoTokenizer, GPT2LMHeadModel
from trainer_hooks.transformers import ElasticTrainer
from trainer_hooks.lightning import ElasticTrainer as LightningTrainer
""",
    "train.py": """
import importlib.machinery, json, logging, os, sys
print("began")
os.environ["HF_HOME"] = "/nowhere"
os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
logging.basicConfig()
executed, execute = [], importlib.machinery.SourceFileLoader.exec_module
importlib.machinery.SourceFileLoader.exec_module = lambda loader, module: (
    executed.append(module.__name__), execute(loader, module)
)
seen = {"early": "transformers" in sys.modules}
import parts
import datasets, pyarrow.compute, tokenizers, torchmetrics, tqdm
from accelerate import PartialState
from lightning.pytorch.utilities import rank_zero_only
from trl import SFTTrainer
seen["executed"] = executed[:]
os.environ["WANDB_MODE"] = "offline"  # too late for Transformers, as in a new interpreter

seen["ranks"] = [rank_zero_only.rank, torchmetrics.utilities.prints.rank_zero_only.rank]
seen["ranks"] += [PartialState(cpu=True).process_index, int(os.environ["RANK"])]
seen["cache"] = str(datasets.config.HF_DATASETS_CACHE)
seen["fingerprint"] = datasets.fingerprint.generate_random_fingerprint()
seen["propagates"] = logging.getLogger("lightning.pytorch").propagate
seen["nvml"] = os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
# Each of these would hang, or do without its threads, if its pool had been started before the fork.
column = pyarrow.array(range(10**5), memory_pool=pyarrow.jemalloc_memory_pool())
table = pyarrow.table({"x": column})
seen["groups"] = table.group_by("x").aggregate([]).num_rows
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
seen["encoded"] = len(tokenizer.encode_batch(["a"] * 100))
seen["monitor"] = tqdm.tqdm(leave=False, file=open(os.devnull, "w")).monitor.is_alive()
with open(f"seen-{os.environ['RANK']}", "w") as file:
    json.dump(seen, file)
""",
}


def test_both_frameworks_start_warm_and_know_their_rank(cluster):
    write(cluster.folder, FILES)
    for name in ("HF_HOME", "HF_DATASETS_CACHE", "TOKENIZERS_PARALLELISM"):
        cluster.env.pop(name, None)
    launcher = cluster.spawn(
        [*FTD_RUN, "--nproc-per-node", "2", "--max-restarts", "0", "-m", "train"], "a"
    )
    assert launcher.wait(180) == 0, cluster.logs()
    output = cluster.output("a")
    assert "slower" not in output and output.count("began") == 2, output
    fingerprints = set()
    for rank in (0, 1):
        seen = json.loads((cluster.folder / f"seen-{rank}").read_text())
        fingerprints.add(seen.pop("fingerprint"))
        assert seen == {
            "early": False,
            "executed": ["parts"],
            "ranks": [rank] * 4,
            "cache": "/nowhere/datasets",
            "propagates": True,
            "nvml": "1",
            "groups": 10**5,
            "encoded": 100,
            "monitor": True,
        }
    assert len(fingerprints) == 2
