"""The private names of torch and CPython that both the launcher and the hooks rely on.

It does not import torch. tests/trainer_hooks/test_internals.py tests it against the installed one.
"""

import sys


def is_dataloader_forking() -> bool:
    """In a fork handler: whether the child will be a DataLoader's worker.

    torch has no hook that runs before it forks a worker, so this looks for its frames on the stack.
    """
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code.co_name != "_worker_loop":  # a worker's own fork
        if frame.f_code.co_qualname.endswith("MultiProcessingDataLoaderIter.__init__"):
            return True
        frame = frame.f_back
    return False
