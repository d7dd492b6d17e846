"""Reading a host: NVML, the kernel log, InfiniBand and operators' checks."""
