"""A file's blocks and their digests.

xxhash releases the GIL, so `digest` and `is_intact` hash large files on several cores. The whole
job waits for that during a recovery.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import trio
from xxhash import xxh3_64_digest

from ftd.protocol.snapshots import BLOCK_BYTES, FileInfo
from ftd.tasks import for_each

T = TypeVar("T")

DIGEST_BYTES = 8
MAX_THREADS = 8
MIN_BLOCKS_A_THREAD = 16


def block_count(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def blocks_between(start: int, end: int) -> range:
    """The blocks that hold a file's bytes from `start` up to `end`."""
    return range(start // BLOCK_BYTES, block_count(end))


def block_runs(ascending_blocks: Iterable[int], longest: int) -> Iterator[range]:
    """Groups blocks into consecutive ranges of up to `longest`."""
    run = range(0)
    for block in ascending_blocks:
        if run and (block != run.stop or len(run) == longest):
            yield run
            run = range(0)
        run = range(run.start if run else block, block + 1)
    if run:
        yield run


def run_bytes(run: range, info: FileInfo) -> int:
    return min(run.stop * BLOCK_BYTES, info.size) - run.start * BLOCK_BYTES


def block_digests(view: memoryview) -> bytes:
    return b"".join(xxh3_64_digest(_block(view, index)) for index in range(block_count(len(view))))


def corrupt_blocks(
    info: FileInfo, view: memoryview, blocks: Iterable[int], *, first_block: int = 0
) -> list[int]:
    """Returns those of `blocks` that do not match. `view` holds the file from `first_block` on."""
    return [
        index
        for index in blocks
        if xxh3_64_digest(_block(view, index - first_block))
        != info.digests[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES]
    ]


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
    shares = (slice(count * n // threads, count * (n + 1) // threads) for n in range(threads))
    return await for_each(shares, lambda run: trio.to_thread.run_sync(work, run), at_once=threads)


def _block(view: memoryview, index: int) -> memoryview:
    return view[index * BLOCK_BYTES : (index + 1) * BLOCK_BYTES]
