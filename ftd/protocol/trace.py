"""The times of a recovery's stages, for whoever wants to know where its time goes."""

import os
import time
from contextlib import suppress

TRACE_VARIABLE = "FTD_TRACE"


def trace(stage: str) -> None:
    """Appends the time of one stage to the file that FTD_TRACE names, if any."""
    if path := os.environ.get(TRACE_VARIABLE):
        with suppress(OSError), open(path, "ab", buffering=0) as file:
            file.write(f"{time.time()} {os.getpid()} {stage}\n".encode())
