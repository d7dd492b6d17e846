"""Reads GPUs through pynvml. Any call can block for ever, so only the probe process comes here."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import pynvml as nv
from msgspec.structs import replace

from ftd.core.health.readings import Gpu, GpuReading, ReadError, pci_address

# Numbers, since older bindings lack some of the names.
_INVALID_ARGUMENT, _NOT_FOUND = 2, 6
_UNSUPPORTED = {3, 13, 25}
_READ_ERRORS: dict[int, ReadError] = {4: "forbidden", 15: "lost", 16: "reset_required"}
_RECOVERY_ACTION = 230
_LINK_ERRORS = (208, 215)  # receive errors and recoveries, by link
_OLD_LINK_ERRORS = (52, 59)  # replays and recoveries, of all links
_VALUE_TYPES = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_XID_EVENTS, _DOUBLE_BIT_EVENTS = 0x8, 0x2


class Device:
    """One GPU. A call that fails gives None, and is noted in the `troubles` of the reading."""

    def __init__(self, index: int) -> None:
        self._troubles: dict[ReadError, str] = {}
        self.handle: Any = None
        self._slow = GpuReading(Gpu(index))  # with the readings that are seldom taken
        self._links: list[int] | None = None

    @property
    def gpu(self) -> Gpu:
        return self._slow.gpu

    def identify(self) -> GpuReading:
        self._troubles = {}
        index = self.gpu.index
        self.handle = self._try("HandleByIndex", lambda: nv.nvmlDeviceGetHandleByIndex(index))
        if self.handle is not None:
            pci = self._get("PciInfo")
            self._slow.gpu = Gpu(
                index,
                self._get("UUID") or "",
                self._get("Name") or "",
                pci_address(pci.domain, pci.bus, pci.device) if pci else "",
                self._migs(),
            )
        return GpuReading(self.gpu, dict(self._troubles))

    def _migs(self) -> tuple[str, ...]:
        count = self._get("MaxMigDeviceCount") or 0
        instances = filter(None, (self._get("MigDeviceHandleByIndex", n) for n in range(count)))
        uuids = (self._try("UUID", partial(nv.nvmlDeviceGetUUID, each)) for each in instances)
        return tuple(filter(None, uuids))

    def subscribe(self, events: object) -> None:
        for kinds in (_XID_EVENTS | _DOUBLE_BIT_EVENTS, _XID_EVENTS):
            try:
                nv.nvmlDeviceRegisterEvents(self.handle, kinds, events)
            except nv.NVMLError:
                continue  # the kernel log and the polls remain
            return

    def read(self, thorough: bool) -> GpuReading:
        """Takes a reading. Unless `thorough`, the slow values are those of an earlier one."""
        if thorough:
            self._read_slow()
        reading = replace(self._slow)
        # An old "lost" is dropped, as the calls below tell whether that still holds.
        self._troubles = {k: why for k, why in reading.troubles.items() if k != "lost" or thorough}
        reading.ecc_uncorrected = self._get("TotalEccErrors", 1, 0)
        reading.recovery_action = next(iter(self._fields([(_RECOVERY_ACTION, 0)])), None)
        reading.temperature_c = self._get_either("TemperatureV", "Temperature", 0)
        reading.throttle = self._get_either(
            "CurrentClocksEventReasons", "CurrentClocksThrottleReasons"
        )
        reading.clock_mhz = self._get("ClockInfo", nv.NVML_CLOCK_SM)
        if rates := self._get("UtilizationRates"):
            reading.utilization = rates.gpu / 100
        reading.troubles = self._troubles
        return reading

    def _read_slow(self) -> None:
        self._troubles = {}
        slow = self._slow = GpuReading(self.gpu)
        slow.ecc_corrected = self._get("TotalEccErrors", 0, 0)
        if rows := self._get("RemappedRows"):
            slow.remap_pending, slow.remap_failed = bool(rows[2]), bool(rows[3])
        elif (pending := self._get("RetiredPagesPendingStatus")) is not None:
            slow.retirement_pending = bool(pending)
        slow.slowdown_c = self._get("TemperatureThreshold", nv.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN)
        slow.max_clock_mhz = self._get("MaxClockInfo", nv.NVML_CLOCK_SM)
        sent, received = (self._get("PcieThroughput", way) for way in (0, 1))  # 20 ms each
        slow.pcie_tx_bytes_s = None if sent is None else sent * 1024.0
        slow.pcie_rx_bytes_s = None if received is None else received * 1024.0
        slow.pcie_width = self._get("CurrPcieLinkWidth")
        slow.pcie_max_width = self._get("MaxPcieLinkWidth")
        slow.pcie_replays = self._get("PcieReplayCounter")
        self._read_links(slow)
        if make_fabric := getattr(nv, "c_nvmlGpuFabricInfoV_t", None):
            fabric = make_fabric()
            if self._get("GpuFabricInfoV", ctypes.byref(fabric)) is not None:
                slow.fabric_state, slow.fabric_status = fabric.state, fabric.status
        slow.troubles = self._troubles

    def _read_links(self, slow: GpuReading) -> None:
        asked = range(nv.NVML_NVLINK_MAX_LINKS) if self._links is None else self._links
        states = {link: self._get("NvLinkState", link) for link in asked}
        if self._links is None and not self._troubles:
            self._links = [link for link, state in states.items() if state is not None]
        if all(state is None for state in states.values()):
            return
        slow.nvlinks = tuple(link for link, state in states.items() if state)
        # Of every link, up or not, or a link's return would look like a burst of errors.
        counts = self._fields([(f, link) for f in _LINK_ERRORS for link in self._links or ()])
        counts = counts or self._fields([(field, 0) for field in _OLD_LINK_ERRORS])
        slow.nvlink_errors = sum(counts) if counts else None

    def _fields(self, wanted: list[tuple[int, int]]) -> list[int]:
        """Returns the values of those (field, scope) pairs that can be read.

        The binding does not check a field's own result, and a failed one would read as 0.
        """
        values = []
        for field in (wanted and self._get("FieldValues", wanted)) or ():
            if field.nvmlReturn:
                self._note(f"field {field.fieldId}", field.nvmlReturn)
            elif field.valueType < len(_VALUE_TYPES):
                values.append(int(getattr(field.value, _VALUE_TYPES[field.valueType])))
        return values

    def _get_either(self, name: str, older: str, *arguments: object) -> Any:
        """Makes a call, or its `older` form where the driver or the binding lacks it."""
        before = len(self._troubles)
        value = self._get(name, *arguments)
        is_unsupported = value is None and len(self._troubles) == before
        return self._get(older, *arguments) if is_unsupported else value

    def _get(self, name: str, *arguments: object) -> Any:
        function = getattr(nv, f"nvmlDeviceGet{name}", None)
        return function and self._try(name, lambda: function(self.handle, *arguments))

    def _try(self, name: str, call: Callable[..., Any]) -> Any:
        try:
            return call()
        except nv.NVMLError as error:
            self._note(name, error.value)
            return None

    def _note(self, name: str, code: int) -> None:
        # The last two are what a GPU says of a link, a sensor or an instance that it lacks.
        if code not in _UNSUPPORTED and code not in (_INVALID_ARGUMENT, _NOT_FOUND):
            trouble = _READ_ERRORS.get(code, "unreadable")
            self._troubles.setdefault(trouble, f"NVML's {name} failed: {nv.NVMLError(code)}")
