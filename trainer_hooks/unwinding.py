"""Tells a loop that an exception has left from one that `break` has.

Python closes the loop's generator in the same way for both, before any handler runs. Only the
instruction that the loop's own frame has reached gives the difference away.
"""

import dis
import inspect
from types import FrameType

# Instructions that can raise. Those that merely drop an iterator, such as POP_TOP, cannot.
_RAISING = ("CALL", "PRECALL", "RAISE", "RERAISE", "BINARY", "LOAD", "COMPARE", "STORE_SUBSCR")


def is_unwinding(closer: FrameType | None) -> bool:
    """`closer` is the frame below a generator that is being closed."""
    while closer is not None and closer.f_code.co_flags & inspect.CO_GENERATOR:
        closer = closer.f_back  # a wrapper, such as a progress bar
    if closer is None:
        return False
    code, offset = closer.f_code.co_code, closer.f_lasti
    while dis.opname[code[offset]] == "CACHE":
        offset -= 2
    return dis.opname[code[offset]].startswith(_RAISING)
