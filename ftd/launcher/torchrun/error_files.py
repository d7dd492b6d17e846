"""Reads the files that torch's `@record` writes when a trainer raises."""

import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftd.protocol.failures import describe_recorded
from ftd.protocol.trainer import Raised

ERROR_FILE_VARIABLE = "TORCHELASTIC_ERROR_FILE"
MAX_BYTES = 16 << 20


@dataclass(frozen=True)
class ErrorFile:
    raised: Raised
    timestamp: float
    document: dict[str, Any]


def read_error_file(path: str) -> ErrorFile | None:
    """Returns None if there is no file, or it is malformed, as when its writer was killed."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode) or found.st_size > MAX_BYTES:
            return None
        document = json.loads(Path(path).read_bytes())
        message, details = document["message"], document
        if not isinstance(message, str):
            message, details = message["message"], message["extraInfo"]
        raised = describe_recorded(message, details.get("py_callstack", ""))
        return ErrorFile(raised, float(details.get("timestamp", 0)), document)
    return None


def pass_on_root_cause(paths: Mapping[int, str], exit_codes: Mapping[int, int]) -> None:
    """Copies this host's first real error to the launcher's own error file. Raises OSError."""
    own = os.environ.get(ERROR_FILE_VARIABLE)
    found = {rank: error for rank, path in paths.items() if (error := read_error_file(path))}
    if own and found:
        first = min(found, key=lambda r: (found[r].raised.kind == "follow_on", found[r].timestamp))
        document = found[first].document
        if isinstance(document["message"], dict):
            document["message"]["errorCode"] = exit_codes.get(first) or 1
        Path(own).write_text(json.dumps(document))
