"""Calls torch in a helper process, as the launcher itself loads neither torch nor CUDA."""

import json
import select
import subprocess
from contextlib import suppress
from typing import Any

from ftd.errors import FtdError
from ftd.launcher.processes import children

HELPER_MODULE = "ftd.launcher.torchrun.torch_helper_main"
ANSWER_TIMEOUT_S = 900  # imports from a busy network file system


class TorchHelper:
    """Calls the functions of `torch_helper_main`. The process starts with the first call."""

    def __init__(self) -> None:
        self._child: children.HelperProcess | None = None

    def ask(self, question: str, **details: Any) -> Any:
        """Returns the result of the function named `question`. Blocks, and raises FtdError."""
        command, pipe = children.python_module(HELPER_MODULE), subprocess.PIPE
        self._child = self._child or children.HelperProcess(command, stdin=pipe, stdout=pipe)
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
            raise FtdError("the helper process that imports torch did not answer")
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
