"""Looks, from a side thread, for signs that a stalled training thread is still at work."""

import re
import threading
import time
from collections import deque
from functools import partial
from itertools import dropwhile, islice
from typing import Any

import torch

from ftd.protocol.console import say
from ftd.protocol.job.progress import (
    STALLED_S,
    STALLED_STEPS,
    WAITS_AT_BARRIER,
    WAITS_FOR_DEVICE,
    WAITS_FOR_NOTHING,
    WAITS_FOR_PEERS,
    Progress,
    StallSample,
)
from ftd.protocol.stacks import MAX_FRAMES, frame_text, own_frame
from trainer_hooks import internals
from trainer_hooks.monitoring.breaker import CircuitBreaker

MAX_GROUPS = 32
PROMPT_CHECK_S = 0.5
REST_S = 0.4  # after a sign of work
# A thread that only waits for the GIL uses some CPU too, at times much in a virtual machine. One
# false sign in ten seconds would hide a hang for good, so it takes several close together.
RUNS_NEEDED, RECENT_SAMPLES = 3, 10
_RUN_S = 0.00018
_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)")
# Collectives; backward, which waits for them and for the device's own thread; and ftd's own waits.
_WAITS = re.compile(
    r"/torch/(distributed|autograd|nn/parallel)/"
    r"|/trainer_hooks/(links/|state/|monitoring/collective_timer)|/ftd/protocol/"
)
# With `--in-place`, a rank waits for its peers here, and may poll while it does.
_IN_PLACE = re.compile(r"/trainer_hooks/(in_place|loop)/")
_COMMIT = re.compile(r"/trainer_hooks/in_place/.* in commit$")


class StallSampler:
    """Samples a rank whose step has stalled: its stack, its collectives, and signs of work.

    Make it on the training thread, and call `poll` often from another.
    """

    def __init__(self, rank: int, device: int | None) -> None:
        self._rank, self._device = rank, device
        self._thread = threading.get_ident()
        self._cpu_clock = time.pthread_getcpuclockid(self._thread)
        self._position: object = None
        self._signs: object = None
        self._runs: deque[bool] = deque(maxlen=RECENT_SAMPLES)
        self._next_sample_at = self._next_prompt_check_at = 0.0
        self._has_prompted = False
        self._threads = CircuitBreaker(rank, "no longer reads its own stack").guard(
            internals.current_frames, {}
        )
        self._collectives = CircuitBreaker(
            rank, "no longer counts its collectives, so a hang may not be traced to a rank"
        ).guard(_collective_counts, ())
        self._allocations = CircuitBreaker(
            rank, "no longer counts allocations on the device as a sign of work"
        ).guard(partial(_allocations, device), 0)

    def poll(self, progress: Progress) -> dict[str, Any]:
        """Takes a sample if one is due, and returns the fields of `progress` to change."""
        now = time.monotonic()
        if (progress.step, progress.stage) != self._position or progress.left:
            self._position, self._signs = (progress.step, progress.stage), None
            self._runs.clear()
            self._next_sample_at = now + max(STALLED_S, STALLED_STEPS * progress.interval_s)
            self._next_prompt_check_at = now + PROMPT_CHECK_S
            is_marked = progress.stall_samples or progress.at_prompt
            return {"stall_samples": (), "at_prompt": False} if is_marked else {}
        # Whatever the step time, as --hang-timeout may be less than the wait for a first sample.
        if now >= self._next_prompt_check_at:
            self._next_prompt_check_at = now + PROMPT_CHECK_S
            if self._is_at_prompt() != progress.at_prompt:
                return {"at_prompt": not progress.at_prompt}
        if now < self._next_sample_at:
            return {}
        frames, collectives = self._frames(), self._collectives()
        computes = self._computes()
        waits_for = self._waits_for(frames)
        if progress.parked or any(map(_COMMIT.search, frames)):
            waits_for = WAITS_AT_BARRIER
        sample = StallSample(self._rank, collectives, own_frame(frames), waits_for)
        if waits_for == WAITS_AT_BARRIER or _IN_PLACE.search(_innermost(frames)):
            frames, computes = _without_our_waits(frames), False
        if not progress.stall_samples:
            # Sent first, as a rank that waits inside the allocator would block the next sample.
            return {"stall_samples": (sample,)}
        before, self._signs = self._signs, (frames, collectives, self._allocations())
        works = before not in (None, self._signs) or (self._device is None and computes)
        if works:
            self._next_sample_at = now + REST_S
        return {"stall_samples": (sample,), "work": progress.work + works}

    def _waits_for(self, frames: list[str]) -> str:
        """Returns what the training thread is waiting for, or "" if it is too early to tell.

        CUDA is not asked, as the call could block too, or spoil a graph that is being captured.
        """
        on_device = self._device is not None
        innermost = _innermost(frames)
        if on_device and (sum(self._runs) >= RUNS_NEEDED or "/torch/cuda/" in innermost):
            return WAITS_FOR_DEVICE
        if _WAITS.search(innermost) or _IN_PLACE.search(innermost):
            return WAITS_FOR_PEERS
        is_known = frames and (not on_device or len(self._runs) == RECENT_SAMPLES)
        return WAITS_FOR_NOTHING if is_known else ""

    def _is_at_prompt(self) -> bool:
        """Whether any thread is at a debugger's prompt.

        Not only the training thread: on CUDA, backward hooks run on autograd's own threads.
        """
        found = any(map(internals.is_at_prompt, self._threads().values()))
        if found and not self._has_prompted:
            self._has_prompted = True
            say(f"rank {self._rank} is at a debugger's prompt; hang detection is paused")
        return found

    def _frames(self) -> list[str]:
        """Returns the training thread's stack as text, outermost frame first."""
        stack = islice(internals.call_stack(self._threads().get(self._thread)), 4 * MAX_FRAMES)
        return [frame_text(*frame) for frame in stack][::-1]

    def _computes(self) -> bool:
        """Whether the thread runs without the GIL, as in a long tensor op but not in a spin loop.

        On CUDA that is how it waits for the device.
        """
        self._runs.append(self._runs_without_the_gil())
        return self._runs[-1] and sum(self._runs) >= RUNS_NEEDED

    def _runs_without_the_gil(self) -> bool:
        try:
            return internals.cpu_time_without_gil(self._cpu_clock) > _RUN_S
        except OSError:  # the thread has ended
            return False


def _innermost(frames: list[str]) -> str:
    return next((frame for frame in reversed(frames) if not _STANDARD_LIBRARY.search(frame)), "")


def _without_our_waits(frames: list[str]) -> list[str]:
    """Drops the innermost frames, as long as they belong to a wait."""
    patterns = _STANDARD_LIBRARY, _WAITS, _IN_PLACE
    return [*dropwhile(lambda frame: any(p.search(frame) for p in patterns), reversed(frames))]


def _allocations(device: int | None) -> int:
    """Returns how many allocations the device has had."""
    if device is None:
        return 0
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    return int(statistics.get("allocation", {}).get("all", {}).get("allocated", 0))


def _collective_counts() -> tuple[tuple[str, int], ...]:
    """Returns the name of each process group that counts, and the collectives it has begun."""
    groups = internals.process_groups()[:MAX_GROUPS]
    counts = ((name, internals.collectives_begun(group)) for group, name in groups)
    return tuple((name, count) for name, count in counts if count is not None)
