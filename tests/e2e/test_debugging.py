"""A person at a debugger's prompt."""

import os
import time

from tests.e2e.signalling import causes

PROMPTS = """
if generation == 1 and step == 5 and rank == 1:
    os.dup2(os.open(args.folder / 'keyboard', os.O_RDWR), 0)
    breakpoint()
if generation == 1 and step == 10:
    dist.breakpoint(rank=1)
if generation == 1 and step == 15 and rank == 1:
    time.sleep(600)
"""
LIMIT_S = 2


def test_a_prompt_is_no_hang_and_the_watch_resumes_after_it(cluster):
    os.mkfifo(cluster.folder / "keyboard")
    cluster.env.pop("PYTHONBREAKPOINT", None)
    options = ["--nproc-per-node", 2, "--hang-timeout", LIMIT_S]
    cluster.configure(*options, arguments=["--inject", PROMPTS])
    cluster.start("a")
    for prompts in (1, 2):
        cluster.wait(lambda: cluster.output("a").count("(Pdb)") == prompts, "a prompt")  # noqa: B023
        time.sleep(2 * LIMIT_S)  # the person thinks
        assert causes(cluster) == []
        with open(os.open(cluster.folder / "keyboard", os.O_WRONLY | os.O_NONBLOCK), "w") as keys:
            keys.write("continue\n")
    cluster.wait_for_output("a", "hung in step 15")
    assert cluster.output("a").count("rank 1 is at a debugger's prompt") == 1
