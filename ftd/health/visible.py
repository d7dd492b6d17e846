"""Which GPUs a process sees, by the rules of CUDA_VISIBLE_DEVICES."""

import re
from collections.abc import Mapping

from ftd.core.health.readings import Gpu, GpuSurvey

_INDEX = re.compile(r"\+?(\d{1,9})", re.ASCII)  # as strtoul reads it, so `1gpu` is 1


def hides_all_gpus(environment: Mapping[str, str]) -> bool:
    """Whether CUDA_VISIBLE_DEVICES names no GPU, as an empty list, -1 or NoDevFiles do."""
    first = environment.get("CUDA_VISIBLE_DEVICES", "0").strip()
    return not (_INDEX.match(first) or first.startswith(("GPU-", "MIG-")))


def used_gpus(survey: GpuSurvey, environment: Mapping[str, str]) -> tuple[str, ...] | None:
    """Returns the UUIDs of the GPUs in use, or None if unknown. In doubt, it names too many."""
    if hides_all_gpus(environment) or survey.trouble in ("absent", "forbidden"):
        return ()
    if survey.trouble:
        return None
    gpus = [reading.gpu for reading in survey.gpus]
    variable = environment.get("CUDA_VISIBLE_DEVICES")
    # CUDA counts the fastest first, which is NVML's order only among equal cards.
    same_order = (
        environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        or len({gpu.name for gpu in gpus if gpu.name}) <= 1
    )
    chosen = list(gpus) if variable is None else []
    for entry in map(str.strip, (variable or "").split(",")):
        if index := _INDEX.match(entry):
            if int(index[1]) >= len(gpus):
                break
            chosen += [gpus[int(index[1])]] if same_order else gpus
        elif entry.startswith(("GPU-", "MIG-")):
            matches = [gpu for gpu in gpus if _is_named(gpu, entry.lower())]
            if not matches and (entry.startswith("MIG-") or not all(gpu.uuid for gpu in gpus)):
                return None
            if len(matches) != 1:
                break
            chosen += matches
        else:
            break  # as CUDA does, at the first entry that names no GPU
    uuids = tuple(dict.fromkeys(gpu.uuid for gpu in chosen))
    return uuids if all(uuids) else None


def _is_named(gpu: Gpu, entry: str) -> bool:
    if entry.startswith("mig-gpu-"):  # the older form: MIG-GPU-UUID/INSTANCE/COMPUTE
        entry = entry.removeprefix("mig-").partition("/")[0]
    return any(name.lower().startswith(entry) for name in (gpu.uuid, *gpu.migs))
