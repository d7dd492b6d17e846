"""A checkpoint's manifest, and its encoding as JSON that carries its own checksum."""

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_hexdigest

from ftd.protocol.snapshots import Layout, SnapshotId, StoredFile
from ftd.protocol.versions import format_of
from ftd.store.base import Corrupt, refuse_newer_format

MANIFEST_NAME = "manifest.json"
FORMAT = 1


class TensorInfo(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]


class Manifest(Struct, frozen=True):
    format: int
    job: str
    snapshot: SnapshotId
    layout: Layout
    files: tuple[StoredFile, ...]
    tensors: dict[str, TensorInfo]

    @property
    def staged_entries(self) -> set[str]:
        return self.layout.comparison.staged_entries() if self.layout.comparison else set()


class _Checksummed(Struct):
    """The same in every format, so that a newer manifest can be told from a damaged one."""

    xxh3: str
    manifest: Raw


def encode_manifest(manifest: Manifest) -> bytes:
    body = msgspec.json.encode(manifest)
    return msgspec.json.encode(_Checksummed(xxh3_64_hexdigest(body), Raw(body))) + b"\n"


def decode_manifest(data: bytes, where: str) -> Manifest:
    try:
        envelope = msgspec.json.decode(data, type=_Checksummed)
        if xxh3_64_hexdigest(bytes(envelope.manifest)) != envelope.xxh3:
            raise Corrupt(f"{where} is damaged: it does not match its checksum.")
        refuse_newer_format(format_of(envelope.manifest), FORMAT, where)
        return msgspec.json.decode(envelope.manifest, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Corrupt(f"{where} is damaged: {error}.") from error
