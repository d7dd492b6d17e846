"""Tries many small projects on one import of torch, each in a fork that stands for a fork server.

Takes their folders, and prints for each what the server said, and what two trainers printed.
"""

import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

from ftd.launcher.processes.extras.preloader import Preloader, PreloadError
from ftd.launcher.processes.forked_child import ForkedChild
from ftd.launcher.processes.preload import PreloadedModules
from ftd.protocol.forkserver import Notice, Preloads, Prepare, TrainerSpec


def in_a_fork(function, *arguments):
    if (pid := os.fork()) == 0:
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.waitpid(pid, 0)


def train(base, extras, rank, output):
    spec = TrainerSpec((b"train.py",), {"RANK": str(rank)}, stdout=output, stderr=output)
    child = ForkedChild("file", spec)
    child.run_cold = lambda: (print("starts over"), os._exit(0))
    sys.modules["__main__"] = type(sys)("__main__")
    child.run_warm(base, extras, print)


def serve(base, folder):
    os.chdir(folder)
    sys.path.append(f"{folder}/site")
    named = tuple(Path("named").read_text().split())
    setbacks = int(Path("setbacks").read_text()) if Path("setbacks").exists() else 0
    preloads = Preloads(named, varying=("RANK",), setbacks=setbacks)
    plan = Prepare("file", b"train.py", True, 1024, preloads)
    told, result = [], {"printed": []}
    preloader = Preloader(base, plan, told.append, lambda: False)
    try:
        preloader.import_steps()
    except PreloadError as error:
        told.append(Notice(f"error: {error}"))
    for rank in () if preloader.successor or "error: " in str(told) else (0, 1):
        if Path("learns").exists() and preloader.read_logs():
            preloader.import_steps()
        with tempfile.NamedTemporaryFile("r") as output:
            in_a_fork(train, base, preloader.new_handover(), rank, output.name)
            result["printed"].append(output.read().strip())
    preloader.begin_generation()
    result["said"] = [each.text for each in told if isinstance(each, Notice)]
    result["is_spent"] = preloader.successor is not None
    Path(folder, "result.json").write_text(json.dumps(result))


def main():
    base = PreloadedModules()
    base.load(lazy_imports=False)
    __import__("trainer_hooks")
    base.hide()
    for folder in sys.argv[1:]:
        in_a_fork(serve, base, folder)


if __name__ == "__main__":
    main()
