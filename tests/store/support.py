import json
import os
import random

import trio

from ftd.protocol.snapshots import FileInfo
from ftd.store.base import StoreLimits
from ftd.store.digests import block_digests

MIB = 1 << 20
QUICK_RETRIES = StoreLimits(first_backoff_s=0.001, longest_backoff_s=0.01)
# Three parts on S3, the last one short.
LARGE = random.Random(0).randbytes(17 * MIB + 123)


def use_environment(monkeypatch, env):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in env.items():
        monkeypatch.setenv(name, value)


async def until(condition):
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110 (threads and other processes change it)
            await trio.sleep(0.01)


def safetensors_file(tensors, metadata=None):
    """`tensors` maps keys to (dtype, shape, bytes); `metadata` maps keys to JSON values."""
    header = {"__metadata__": {key: json.dumps(value) for key, value in (metadata or {}).items()}}
    data = bytearray()
    for key, (dtype, shape, raw) in tensors.items():
        offsets = [len(data), len(data) + len(raw)]
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += raw
    text = json.dumps(header).encode()
    return memoryview(bytearray(len(text).to_bytes(8, "little") + text) + data)


def info_of(name, view):
    return FileInfo(name, len(view), block_digests(view))
