"""Looks, from a side thread, for signs that a stalled training thread is still at work."""

import ctypes
import operator
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ftd.protocol.job import Progress, Sighting
from ftd.protocol.stacks import MAX_FRAMES, frame_text, own_frame

STALLED_S = 1.0
STALLED_STEPS = 2
MAX_GROUPS = 32
REST_S = 0.4  # after a sign of work
# A thread that only waits for the GIL uses some CPU too, at times much in a virtual machine. One
# false sign in ten seconds would hide a hang for good, so it takes several close together.
RUNS_NEEDED, RECENT_LOOKS = 3, 10
_RUN_S = 0.00018
_nap_holding_the_gil = partial(ctypes.PyDLL(None).usleep, 1000)


class Witness:
    """Made on the training thread."""

    def __init__(self, rank: int, device: int | None) -> None:
        self._rank, self._device = rank, device
        self._thread = threading.get_ident()
        self._cpu_clock = time.pthread_getcpuclockid(self._thread)
        self._position: object = None
        self._signs: object = None
        self._runs: deque[bool] = deque(maxlen=RECENT_LOOKS)
        self._next_look = 0.0

    def look(self, progress: Progress) -> dict[str, Any]:
        """Returns changes to the progress."""
        now = time.monotonic()
        if (progress.step, progress.stage) != self._position or progress.left:
            self._position, self._signs = (progress.step, progress.stage), None
            self._runs.clear()
            self._next_look = now + max(STALLED_S, STALLED_STEPS * progress.step_s)
            return {"sightings": ()} if progress.sightings else {}
        if now < self._next_look:
            return {}
        frames, collectives = self._frames(), _collectives_begun()
        sightings = (Sighting(self._rank, collectives, own_frame(frames)),)
        if not progress.sightings:
            # Sent first, as a rank that waits inside the allocator would block the next look.
            return {"sightings": sightings}
        before, self._signs = self._signs, (frames, collectives, self._allocations())
        works = before not in (None, self._signs) or (self._device is None and self._computes())
        if works:
            self._next_look = now + REST_S
        return {"sightings": sightings, "work": progress.work + works}

    def _frames(self) -> list[str]:
        frames: list[str] = []
        frame = sys._current_frames().get(self._thread)
        while frame is not None and len(frames) < 4 * MAX_FRAMES:
            code = frame.f_code
            frames.append(frame_text(code.co_filename, frame.f_lineno or 0, code.co_name))
            frame = frame.f_back
        return frames[::-1]

    def _allocations(self) -> int:
        if self._device is None:
            return 0
        statistics = torch.cuda.memory_stats_as_nested_dict(self._device)
        return int(statistics.get("allocation", {}).get("all", {}).get("allocated", 0))

    def _computes(self) -> bool:
        """Whether it keeps running without the GIL, as in long ops but not in a spin loop.

        That proves nothing on CUDA, where waiting for the device also spins.
        """
        self._runs.append(self._runs_without_the_gil())
        return self._runs[-1] and sum(self._runs) >= RUNS_NEEDED

    def _runs_without_the_gil(self) -> bool:
        read = partial(time.clock_gettime, self._cpu_clock)
        try:
            # No bytecode runs between the calls, so the GIL cannot change hands. The nap frees
            # this core, which the training thread may share.
            before, _, after = map(operator.call, (read, _nap_holding_the_gil, read))
        except OSError:  # the thread has ended
            return False
        return bool(after - before > _RUN_S)


def _collectives_begun() -> tuple[tuple[str, int], ...]:
    counts = []
    for group, name in list(dist.distributed_c10d._world.pg_names.items())[:MAX_GROUPS]:
        with suppress(RuntimeError, AttributeError):  # not every backend counts
            counts.append((name, group._get_sequence_number_for_group()))  # type: ignore[attr-defined]
    return tuple(counts)
