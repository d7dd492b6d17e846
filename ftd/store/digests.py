"""Digests of a file's blocks. xxhash releases the GIL while it hashes one."""

from collections.abc import Iterable

from xxhash import xxh3_64_digest

from ftd.protocol.snapshots import BLOCK_BYTES, FileInfo

DIGEST_BYTES = 8


def block_count(size: int) -> int:
    return -(-size // BLOCK_BYTES)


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


def _block(view: memoryview, index: int) -> memoryview:
    return view[index * BLOCK_BYTES : (index + 1) * BLOCK_BYTES]
