"""A short compute and copy test through torch: `exercise SECONDS`, a result a line."""

import sys
import time
from collections.abc import Callable

import torch

from ftd.health.lifeline import run_until_orphaned
from ftd.health.results import Result
from ftd.text import size

SIDE = 1024
COPY_BYTES = 64 << 20


def exercise(device: torch.device, seconds: float) -> Result:
    """Multiplies matrices on a device for `seconds`, copies bytes there and back, and checks."""
    name = f"compute {device}"
    try:
        wrong, rounds = _multiply(device, seconds)
        if wrong:
            return Result(name, "failed", f"{wrong} of {rounds} matrix products were wrong")
        intact, rate = _copy(device)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        is_taken = "out of memory" in reason or "busy or unavailable" in reason
        if is_taken:
            return Result(name, "warning", f"not tested, as it is in use: {reason}")
        return Result(name, "failed", reason)
    if not intact:
        return Result(name, "failed", "bytes changed on their way to the device and back")
    return Result(name, "ok", f"{rounds} exact matrix products; copies at {size(rate)}/s")


def _multiply(device: torch.device, seconds: float) -> tuple[int, int]:
    """Returns how many products were wrong, and how many were computed."""
    # Small integers make every sum exact, in any order and under TF32.
    left, right = torch.randint(-2, 3, (2, SIDE, SIDE)).float()
    expected = (left.double() @ right.double()).float().to(device)
    left, right = left.to(device), right.to(device)
    wrong, rounds, end = 0, 0, time.monotonic() + seconds
    while rounds < 2 or time.monotonic() < end:
        wrong += not torch.equal(torch.mm(left, right), expected)
        rounds += 1
    return wrong, rounds


def _copy(device: torch.device) -> tuple[bool, float]:
    """Returns whether the bytes came back intact, and their rate in bytes a second."""
    sent = torch.empty(COPY_BYTES // 8, dtype=torch.int64, pin_memory=device.type == "cuda")
    back = torch.zeros_like(sent.random_(), pin_memory=device.type == "cuda")
    there = torch.zeros_like(sent, device=device)
    began = time.perf_counter()
    back.copy_(there.copy_(sent))
    elapsed = time.perf_counter() - began
    return torch.equal(sent, back), 2 * COPY_BYTES / elapsed


def main(send: Callable[[Result], None]) -> None:
    if torch.version.cuda is None:
        send(Result("compute cuda", "warning", "not tested, as this torch is built without CUDA"))
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        send(Result("compute cuda", "failed", str(error).partition("\n")[0]))
        return
    for index in range(torch.cuda.device_count()):
        send(exercise(torch.device("cuda", index), float(sys.argv[1])))


if __name__ == "__main__":
    run_until_orphaned(main)
