"""Hashes large files on several cores, as the whole job waits for that during a recovery."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import trio

from ftd.protocol.snapshots import BLOCK_BYTES, FileInfo
from ftd.store.digests import block_count, block_digests, corrupt_blocks

T = TypeVar("T")
MAX_THREADS = 8
MIN_BLOCKS_A_THREAD = 16


async def digest(view: memoryview) -> bytes:
    def work(run: slice) -> bytes:
        return block_digests(view[run.start * BLOCK_BYTES : run.stop * BLOCK_BYTES])

    return b"".join(await _share_out(block_count(len(view)), work))


async def is_intact(info: FileInfo, view: memoryview, blocks: Sequence[int]) -> bool:
    return not any(
        await _share_out(len(blocks), lambda run: corrupt_blocks(info, view, blocks[run]))
    )


async def _share_out(count: int, work: Callable[[slice], T]) -> list[T]:
    """Splits `range(count)` among threads, and returns their results in order."""
    threads = max(1, min(len(os.sched_getaffinity(0)), MAX_THREADS, count // MIN_BLOCKS_A_THREAD))
    results: dict[int, T] = {}

    async def run(thread: int) -> None:
        share = slice(count * thread // threads, count * (thread + 1) // threads)
        results[thread] = await trio.to_thread.run_sync(work, share)

    async with trio.open_nursery() as nursery:
        for thread in range(threads):
            nursery.start_soon(run, thread)
    return [results[thread] for thread in range(threads)]
