"""Tells a thread that waits for a person at a debugger's prompt."""

from types import FrameType

# By package and function. ipdb, remote-pdb and torch.distributed.breakpoint are built on pdb.
_PROMPTS = {
    ("pdb", "interaction"),
    ("pudb", "interaction"),
    ("code", "interact"),
    ("IPython", "interact"),
}
_FUNCTIONS = {function for _, function in _PROMPTS}


def is_at_prompt(frame: FrameType | None) -> bool:
    while frame is not None:
        if (function := frame.f_code.co_name) in _FUNCTIONS:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if (package, function) in _PROMPTS:
                return True
        frame = frame.f_back
    return False
