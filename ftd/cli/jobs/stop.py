"""`ftd stop`: ends a running job at a step boundary, with a checkpoint."""

import argparse

from ftd.cli.common.job_requests import add_job_arguments, request_of_job
from ftd.cli.common.output import say


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, timeout_s=900)


def execute(args: argparse.Namespace) -> None:
    job = request_of_job(args, "stop").status
    if job.checkpoint_step is not None and job.checkpoint_step == job.snapshot_step:
        say(f"job {job.name} has stopped, with a checkpoint of step {job.checkpoint_step}")
    else:
        say(f"job {job.name} has left this host; `ftd history {job.location}` shows its end")
