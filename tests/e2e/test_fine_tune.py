"""distilgpt2 through `ElasticTrainer` on streamed files: a long set-up, a late rank, a bad host."""

import json
import os
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from huggingface_hub import snapshot_download

from tests.cli.support import ROOT

MODEL, STEPS, PATIENCE_S = "distilbert/distilgpt2", 12, 500
SCRIPT = f"""
import os, resource, runpy, sys, time
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

def after_optimizer(optimizer, *_):
    if os.environ["FTD_NODE_NAME"] == "c" and next(iter(optimizer.state.values()))["step"] > 1:
        os.abort()
    if os.environ["RANK"] == "1":
        time.sleep(3)

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
register_optimizer_step_post_hook(after_optimizer)
time.sleep(25)
del sys.argv[1]
runpy.run_path({str(ROOT / "examples/hugging_face_trainer.py")!r}, run_name="__main__")
"""


@pytest.fixture
def model():
    try:
        return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {MODEL}: {error}")


def write_shards(folder, texts, count=5):
    from pyarrow import parquet, table

    for number in range(count):
        parquet.write_table(table({"text": texts[number::count]}), folder / f"{number}.parquet")


def loss_of(model, texts):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenize = AutoTokenizer.from_pretrained(model)
    tokens = tokenize(texts, truncation=True, max_length=8, return_tensors="pt")["input_ids"]
    return AutoModelForCausalLM.from_pretrained(model)(tokens, labels=tokens).loss.item()


@pytest.mark.alone  # beside other tests, two cores make a checkpoint of 1 GiB truly overdue
@pytest.mark.timeout(900)
def test_it_commits_on_time_and_finishes_on_the_healthy_hosts(cluster, model):
    options = ["--nnodes", "2:3", "--persist-interval", "15s", "--keep-last", "1"]
    paragraphs = (part.split() for part in "\n\n".join(topics.values()).split("\n\n"))
    texts = [" ".join(words) for words in paragraphs if len(words) > 8]
    write_shards(cluster.folder, texts)
    arguments = ["*.parquet", "--model", model, "--steps", STEPS, "--length", 8]
    cluster.configure(*options, arguments=arguments, source=SCRIPT)
    cluster.env |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    cluster.env["HF_DATASETS_CACHE"] = str(cluster.folder / "datasets")
    cluster.start(*"abc")
    cluster.wait(lambda: cluster.records("ended"), "the end", PATIENCE_S)
    assert cluster.exit_codes() == dict.fromkeys("abc", 0), cluster.logs()

    generations = cluster.records("generation")
    causes = {(cause["kind"], cause["host"]) for g in generations[2:] for cause in g["causes"]}
    assert causes - {("joined", "c")} == {("crashed", "c"), ("benched", "c"), ("unrescued", "")}
    assert [member["name"] for member in generations[-1]["members"]] == ["a", "b"]
    steps = [body["snapshot"]["step"] for body in cluster.records("committed")]
    assert len(steps) >= 3 and steps[-1] == STEPS
    history = json.loads(cluster.ftd("history", cluster.job, "--json").stdout)
    assert "overdue" not in {c["kind"] for notice in history["notices"] for c in notice["causes"]}
    # After a restart, c dies before the ranks are compared, so nobody can stand in for it.
    lost = [incident["steps_lost"] for incident in history["incidents"]]
    assert lost[:3] == [0, 1, 1] and not any(lost[3:])
    assert Path(cluster.job, cluster.records("committed")[-1]["folder"]).is_dir()
    unseen = texts[200::20]
    assert loss_of(cluster.folder / "tuned", unseen) < loss_of(model, unseen) - 0.1
