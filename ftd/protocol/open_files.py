"""Flushes a trainer's open files before it is killed, so that it loses no metrics or logs."""

import gc
import io
import sys
from contextlib import suppress


def flush_files() -> None:
    writers = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in (sys.stdout, sys.stderr, *(o for o in gc.get_objects() if type(o) in writers)):
        with suppress(Exception):
            file.flush()
