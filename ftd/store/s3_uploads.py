"""Create-if-absent on S3, in one request or in parts, and what unfinished uploads leave."""

import secrets
from collections.abc import Awaitable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

import trio

from ftd.store.base import SMALL_BYTES, StoreError
from ftd.store.s3_requests import TRANSFERS_AT_ONCE, Bucket, S3NotFound, S3Rejected
from ftd.tasks import for_each

PART_BYTES = 8 << 20
_LARGE_PART_BYTES = 32 << 20
_MOST_PARTS = 10_000
_ABORT_S = 2.0
_WRITER = "ftd-writer"


def part_size(size: int) -> int:
    """Chooses a part size. Larger ones cost less, once there are enough for every connection."""
    roomy = min(size // (PART_BYTES * TRANSFERS_AT_ONCE * 2), _LARGE_PART_BYTES // PART_BYTES)
    return PART_BYTES * max(1, roomy, -(-size // (PART_BYTES * _MOST_PARTS)))


async def head(bucket: Bucket, key: str, *, transfer: bool = False) -> Any | None:
    with suppress(S3NotFound):
        return await bucket.call("read", "head_object", transfer=transfer, Key=key)
    return None


async def put_object(bucket: Bucket, key: str, view: memoryview, **parameters: Any) -> None:
    parameters |= {"Key": key, "Body": view}
    large = len(view) > SMALL_BYTES
    await bucket.call("write", "put_object", transfer=large, size=len(view), **parameters)


class ConditionalUpload:
    """Creates one object unless it exists, in one request or in parts."""

    def __init__(self, bucket: Bucket, key: str, view: memoryview, gate: trio.Event | None) -> None:
        self._bucket = bucket
        self._key = key
        self._view = view
        self._gate = gate
        # After a lost reply the retry finds an object; this tells whether it is our own.
        self._metadata = {_WRITER: secrets.token_hex(16)}

    async def run(self) -> bool:
        """Returns whether this upload created the object."""
        large = len(self._view) > SMALL_BYTES
        if large and await head(self._bucket, self._key, transfer=True) is not None:
            return False
        if len(self._view) <= PART_BYTES:
            return await self._won(self._send_whole())
        started = await self._transfer("create_multipart_upload", Metadata=self._metadata)
        won = False
        try:
            won = await self._won(self._send_in_parts(started["UploadId"]))
            return won
        finally:
            if not won:
                with trio.move_on_after(_ABORT_S, shield=True), suppress(StoreError):
                    await abort(self._bucket, self._key, started["UploadId"])

    async def _pass_gate(self) -> None:
        if self._gate is not None:
            await self._gate.wait()

    async def _won(self, write: Awaitable[None]) -> bool:
        """Awaits the write, and returns whether the object that now exists is this upload's."""
        try:
            await write
        except S3Rejected as error:
            aborted = isinstance(error, S3NotFound) or error.code == "InvalidPart"
            if error.status != 412 and not aborted:
                raise
            found = await head(self._bucket, self._key)
            if found is None:
                raise StoreError(
                    f"Cannot write {self._bucket.url(self._key)}: it was deleted meanwhile."
                ) from error
            metadata = {name.lower(): value for name, value in found["Metadata"].items()}
            return bool(metadata.get(_WRITER) == self._metadata[_WRITER])
        return True

    async def _send_whole(self) -> None:
        await self._pass_gate()
        condition = {"IfNoneMatch": "*", "Metadata": self._metadata}
        await put_object(self._bucket, self._key, self._view, **condition)

    async def _send_in_parts(self, upload_id: str) -> None:
        total, size = len(self._view), part_size(len(self._view))
        send = partial(self._transfer, UploadId=upload_id)

        async def send_part(start: int) -> dict[str, Any]:
            number, view = 1 + start // size, self._view[start : start + size]
            reply = await send("upload_part", size=len(view), PartNumber=number, Body=view)
            return {"PartNumber": number, "ETag": reply["ETag"]}

        parts = await for_each(range(0, total, size), send_part, at_once=TRANSFERS_AT_ONCE)
        await self._pass_gate()
        done = {"Parts": parts}
        await send("complete_multipart_upload", size=total, MultipartUpload=done, IfNoneMatch="*")

    async def _transfer(self, operation: str, **options: Any) -> Any:
        return await self._bucket.call("write", operation, transfer=True, Key=self._key, **options)


async def abort(bucket: Bucket, key: str, upload_id: str) -> None:
    with suppress(S3NotFound):
        await bucket.call("clean up", "abort_multipart_upload", Key=key, UploadId=upload_id)


async def abort_uploads(bucket: Bucket, prefix: str, *, only_dead: bool) -> None:
    async def consider(upload: Any) -> None:
        if not only_dead or await _is_dead(bucket, upload):
            await abort(bucket, upload["Key"], upload["UploadId"])

    markers: dict[str, Any] = {}
    while True:
        page = await bucket.call("clean up", "list_multipart_uploads", Prefix=prefix, **markers)
        await for_each(page.get("Uploads", ()), consider, at_once=4)
        if not page.get("IsTruncated"):
            return
        markers = {
            name: page[f"Next{name}"]
            for name in ("KeyMarker", "UploadIdMarker")
            if page.get(f"Next{name}")
        }


async def _is_dead(bucket: Bucket, upload: Any) -> bool:
    """Whether a multipart upload is long idle, or its key has been created by another."""
    if await head(bucket, upload["Key"]) is not None:
        return True
    times = [upload["Initiated"]] if "Initiated" in upload else []
    query = {"Key": upload["Key"], "UploadId": upload["UploadId"], "PartNumberMarker": 0}
    try:
        async for page in bucket.pages("clean up", "list_parts", "PartNumberMarker", **query):
            times += [part["LastModified"] for part in page.get("Parts", ())]
    except S3NotFound:
        return False  # it has just ended
    # The service's clock made those times, so ours has no say.
    now = page["ResponseMetadata"]["HTTPHeaders"].get("date")
    if not times or now is None:
        return False
    idle = parsedate_to_datetime(now) - max(times)
    return bool(max(idle.total_seconds(), 0) >= bucket.limits.abandoned_after_s)
