"""Other threads' frames, read without harm to them."""

import gc
import sys
from collections.abc import Callable
from itertools import chain
from operator import call
from types import FrameType
from typing import Any, cast


def current_frames() -> dict[int, FrameType]:
    """`sys._current_frames()`, with no collection inside it.

    Python 3.11 may collect there while it holds the lock on its list of threads. Freeing a
    `threading.local` takes the same lock, and the whole process then stands still for good.
    """
    calls: list[Callable[[], Any]] = [gc.disable, sys._current_frames]
    put_back = map((gc.disable, gc.enable).__getitem__, map(call, [gc.isenabled]))
    try:
        # These iterators run no bytecode, so no other thread finds the collector off, and none
        # that turns it on or off is overruled.
        _, _, frames, _ = chain(map(calls.append, put_back), map(call, calls))
    except Exception:  # an audit hook's
        calls[-1]()
        raise
    return cast(dict[int, FrameType], frames)
