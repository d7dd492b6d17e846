"""The process that talks to the driver: `probe list`, or `probe watch INTERVAL`.

It writes one JSON message a line, and ends when its standard input closes.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import pynvml as nv

from ftd.core.health.readings import GpuReading, GpuSurvey, SurveyError, Xid
from ftd.health.lifeline import run_until_orphaned
from ftd.health.nvml import Device

THOROUGH_EVERY = 5  # polls
EVENT_WAIT_MS = 500
# An application can raise thousands of Xids a second, and each asks for a poll.
QUIET_S = 0.25
_START_ERRORS: dict[int, SurveyError] = {9: "absent", 12: "absent", 4: "forbidden", 17: "forbidden"}

Send = Callable[[GpuSurvey | Xid], None]


class NvmlProbe:
    """Sends surveys of all GPUs, and each Xid that NVML announces."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._look_now = threading.Event()
        nv.nvmlInit()
        self._devices = [Device(index) for index in range(nv.nvmlDeviceGetCount())]
        self._version = ""
        with suppress(nv.NVMLError):
            self._version = nv.nvmlSystemGetDriverVersion()

    def list(self) -> None:
        """Sends one survey, with nothing but the identities."""
        self._send(GpuSurvey(tuple(device.identify() for device in self._devices), self._version))

    def watch(self, interval: float) -> None:
        """Sends a survey each `interval` seconds, and at once after an event."""
        events = None
        with suppress(nv.NVMLError):
            events = nv.nvmlEventSetCreate()
        self._poll(events, thorough=True)
        if events is not None:  # only now does the reader know the GPUs that events name
            threading.Thread(target=self._listen, args=(events,), daemon=True).start()
        while True:
            for left in reversed(range(THOROUGH_EVERY)):
                prompted = self._look_now.wait(interval)
                self._look_now.clear()
                self._poll(events, thorough=left == 0)
                if prompted:
                    time.sleep(min(interval, QUIET_S))

    def _poll(self, events: object, thorough: bool) -> None:
        readings = (self._read(device, events, thorough) for device in self._devices)
        self._send(GpuSurvey(tuple(readings), self._version))

    def _read(self, device: Device, events: object, thorough: bool) -> GpuReading:
        if device.gpu.uuid:
            return device.read(thorough)
        identity = device.identify()
        if not device.gpu.uuid:
            identity.troubles = identity.troubles or {"unreadable": "NVML gives no UUID for it"}
            return identity
        if events is not None:
            device.subscribe(events)
        return device.read(thorough=True)

    def _listen(self, events: object) -> None:
        told: dict[Xid, float] = {}
        while True:
            began = time.monotonic()
            try:
                event = nv.nvmlEventSetWait_v2(events, EVENT_WAIT_MS)
            except nv.NVMLError:  # a timeout; or else a lost GPU, which the polls report
                time.sleep(max(0, began + QUIET_S - time.monotonic()))
                continue
            if event.eventType == nv.nvmlEventTypeXidCriticalError:
                xid = Xid(event.eventData, self._uuid_of(event.device))
                now = time.monotonic()
                told = {known: at for known, at in told.items() if now - at < QUIET_S}
                if xid not in told:
                    told[xid] = now
                    self._send(xid)
            self._look_now.set()

    def _uuid_of(self, handle: object) -> str:
        """Finds the GPU of a handle without asking the driver, which may be about to hang."""
        matches = (d.gpu.uuid for d in self._devices if _address(d.handle) == _address(handle))
        return next(matches, "")


def _address(handle: object) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value  # type: ignore[arg-type]


def main(send: Send) -> None:
    try:
        probe = NvmlProbe(send)
    except nv.NVMLError as error:
        trouble = _START_ERRORS.get(error.value, "unreadable")
        return send(GpuSurvey(trouble=trouble, detail=f"NVML does not start: {error}"))
    if sys.argv[1] == "list":
        probe.list()
    else:
        probe.watch(float(sys.argv[2]))


if __name__ == "__main__":
    run_until_orphaned(main)
