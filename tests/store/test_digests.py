import os
import random

import pytest

from ftd.protocol.snapshots import BLOCK_BYTES, FileInfo
from ftd.store.digests import block_count, block_digests, digest, is_intact


@pytest.mark.parametrize("size", [1, BLOCK_BYTES, 49 * BLOCK_BYTES + 7])
async def test_threads_that_share_a_file_miss_no_block(monkeypatch, size):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    view = memoryview(bytearray((random.randbytes(4099) * (size // 4099 + 1))[:size]))
    info = FileInfo("file", size, await digest(view))
    blocks = list(range(block_count(size)))
    assert info.digests == block_digests(view)
    assert await is_intact(info, view, blocks)
    for block in blocks:
        last = min((block + 1) * BLOCK_BYTES, size) - 1
        view[last] ^= 1
        assert not await is_intact(info, view, blocks)
        view[last] ^= 1
