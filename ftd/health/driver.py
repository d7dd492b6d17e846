"""Runs the NVML probe as a child, so that a hung driver cannot hang the caller."""

import ctypes
from collections.abc import Callable

import msgspec
import trio

from ftd.core.health.readings import GpuSurvey, Xid
from ftd.health.children import PipedChild, open_child, python_module

LIBRARY, CUDA_LIBRARY = "libnvidia-ml.so.1", "libcuda.so.1"
NO_LIBRARY = GpuSurvey(trouble="absent", detail=f"there is no {LIBRARY}")
CPU_MODE = "no NVIDIA driver, so CPU mode: GPU health is not watched"

_PROBE = "ftd.health.probe"
_decoder: msgspec.json.Decoder[GpuSurvey | Xid] = msgspec.json.Decoder(GpuSurvey | Xid)


async def has_library(name: str) -> bool:
    """Whether a library loads. That does not touch the driver, and spares a CPU host a child."""
    try:
        await trio.to_thread.run_sync(ctypes.CDLL, name, abandon_on_cancel=True)
    except OSError:
        return False
    return True


async def survey_once(patience: float, *, identities_only: bool = False) -> GpuSurvey:
    """Returns one survey, or why there was none within `patience` seconds."""
    if not await has_library(LIBRARY):
        return NO_LIBRARY
    arguments = ["list"] if identities_only else ["watch", "3600"]
    try:
        async with open_child(python_module(_PROBE, *arguments)) as probe:
            survey = await _next_message(probe, patience, patience)
    except OSError as error:
        return _unstarted(error)
    assert isinstance(survey, GpuSurvey)
    return survey


async def follow_probe(
    interval: float, start_s: float, poll_s: float, tell: Callable[[GpuSurvey | Xid], None]
) -> GpuSurvey:
    """Runs one probe process until it meets trouble, which it tells and returns.

    Its first survey may take `start_s`, and each later one `poll_s`.
    """
    try:
        async with open_child(python_module(_PROBE, "watch", str(interval))) as probe:
            limit, waited = start_s, 0.0
            while True:
                began = trio.current_time()
                message = await _next_message(probe, interval + limit - waited, limit)
                tell(message)
                if isinstance(message, Xid):  # from a thread of its own, so no sign of life
                    waited += min(trio.current_time() - began, 1)
                elif message.trouble:
                    break
                else:
                    limit, waited = poll_s, 0.0
    except OSError as error:
        tell(message := _unstarted(error))
        return message
    # One that is blocked in the kernel cannot die, and another would only queue up behind it.
    await probe.process.wait()
    return message


async def _next_message(probe: PipedChild, patience: float, limit: float) -> GpuSurvey | Xid:
    """Returns the probe's next message, or a survey that says how the probe failed."""
    try:
        line = await probe.read_line(patience)
    except TimeoutError:
        return GpuSurvey(trouble="hung", detail=f"NVML gave no answer in {limit:g} s")
    if line is None:
        return GpuSurvey(
            trouble="unreadable", detail=f"the NVML probe {await probe.describe_exit()}"
        )
    try:
        return _decoder.decode(line)
    except msgspec.DecodeError as error:  # ftd was upgraded under a running daemon
        return GpuSurvey(trouble="unreadable", detail=f"the NVML probe made no sense: {error}")


def _unstarted(error: OSError) -> GpuSurvey:
    return GpuSurvey(trouble="unreadable", detail=f"the NVML probe cannot start: {error}")
