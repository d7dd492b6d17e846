"""The variables that NCCL needs for a recovery in place, which launchers set and trainers check."""

from collections.abc import Mapping

_OFF = ("0", "n", "no", "f", "false")


def in_place_variables() -> dict[str, str]:
    """Returns the defaults for a trainer's environment."""
    return {
        # torch would otherwise end the process when a collective fails, or when its watchdog is
        # held up by an abort.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
        # A wait would abort its communicator by itself.
        "TORCH_NCCL_BLOCKING_WAIT": "0",
        # These have torch's threads use the store, which is gone after a fault.
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        "TORCH_NCCL_PROPAGATE_ERROR": "0",
        # An abort may hang, or fail to free memory, on a communicator that uses NVLink SHARP.
        "NCCL_NVLS_ENABLE": "0",
    }


def contradiction(environment: Mapping[str, str]) -> str:
    """Returns why NCCL cannot recover in place with these variables, or ""."""
    for name in in_place_variables():
        if (value := environment.get(name, "unset")).lower() not in _OFF:
            return f"NCCL needs {name}=0, and it is {value}"
    return ""
