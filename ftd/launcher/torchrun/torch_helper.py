"""Puts questions to torch in another process: the launcher has neither torch nor CUDA."""

import json
import select
import subprocess
from contextlib import suppress
from typing import Any, Self

from ftd.errors import FtdError
from ftd.launcher.processes import children

ANSWER_TIMEOUT_S = 900  # imports from a busy network file system


class TorchHelper:
    """The process starts with the first question. `torch_helper_main` lists them."""

    def __init__(self) -> None:
        self._child: children.HelperProcess | None = None

    def ask(self, question: str, **details: Any) -> Any:
        self._child = self._child or children.HelperProcess(
            "ftd.launcher.torchrun.torch_helper_main",
            [],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        questions, answers = self._child.process.stdin, self._child.process.stdout
        assert questions is not None and answers is not None
        line = b""
        with suppress(OSError):
            questions.write(json.dumps([question, details]).encode() + b"\n")
            questions.flush()
            if select.select([answers], [], [], ANSWER_TIMEOUT_S)[0]:
                line = answers.readline()
        if not line:
            self.close()
            raise FtdError("the process that asks torch gave no answer")
        answer, error = json.loads(line)
        if error:
            raise FtdError(error)
        return answer

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.process.kill()
            with suppress(subprocess.TimeoutExpired):
                child.process.communicate(timeout=children.EXIT_TIMEOUT_S)
            children.running.discard(child.process.pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
