"""Create-if-absent on S3, in one request or in parts, and what unfinished uploads leave."""

import secrets
from collections.abc import Awaitable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import trio

from ftd.store.base import SMALL_BYTES, StoreError
from ftd.store.concurrency import for_each
from ftd.store.s3_requests import TRANSFERS_AT_ONCE, Bucket, RequestBody, S3Rejected

PART_BYTES = 8 << 20
_LARGE_PART_BYTES = 32 << 20
_MOST_PARTS = 10_000
_ABORT_S = 2.0
_WRITER = "ftd-writer"


def part_size(size: int) -> int:
    """Larger parts cost both ends less, once there are enough to keep every connection busy."""
    roomy = min(size // (PART_BYTES * TRANSFERS_AT_ONCE * 2), _LARGE_PART_BYTES // PART_BYTES)
    return PART_BYTES * max(1, roomy, -(-size // (PART_BYTES * _MOST_PARTS)))


async def head(bucket: Bucket, key: str, *, transfer: bool = False) -> Any | None:
    try:
        return await bucket.call("read", "head_object", transfer=transfer, Key=key)
    except S3Rejected as error:
        if error.absent:
            return None
        raise


async def put_object(bucket: Bucket, key: str, view: memoryview, **parameters: Any) -> None:
    await bucket.retry(
        "write",
        key,
        lambda: bucket.send("put_object", Key=key, Body=RequestBody(view), **parameters),
        size=len(view),
        transfer=len(view) > SMALL_BYTES,
    )


class ConditionalUpload:
    """One try at creating one object."""

    def __init__(self, bucket: Bucket, key: str, view: memoryview, gate: trio.Event | None) -> None:
        self._bucket = bucket
        self._key = key
        self._view = view
        self._gate = gate
        # After a lost reply the retry finds an object; this tells whether it is our own.
        self._metadata = {_WRITER: secrets.token_hex(16)}

    async def run(self) -> bool:
        large = len(self._view) > SMALL_BYTES
        if large and await head(self._bucket, self._key, transfer=True) is not None:
            return False
        if len(self._view) <= PART_BYTES:
            await self._pass_gate()
            return await self._won(
                put_object(
                    self._bucket, self._key, self._view, IfNoneMatch="*", Metadata=self._metadata
                )
            )
        started = await self._bucket.call(
            "write",
            "create_multipart_upload",
            transfer=True,
            Key=self._key,
            Metadata=self._metadata,
        )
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
        try:
            await write
        except S3Rejected as error:
            aborted = error.absent or error.code == "InvalidPart"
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

    async def _send_in_parts(self, upload_id: str) -> None:
        bucket, key = self._bucket, self._key
        size = part_size(len(self._view))
        parts = [{"PartNumber": 1 + start // size} for start in range(0, len(self._view), size)]

        async def send_part(part: dict[str, Any]) -> None:
            number = part["PartNumber"]
            view = self._view[(number - 1) * size : number * size]
            reply = await bucket.retry(
                "write",
                key,
                lambda: bucket.send(
                    "upload_part",
                    Key=key,
                    UploadId=upload_id,
                    PartNumber=number,
                    Body=RequestBody(view),
                ),
                size=len(view),
                transfer=True,
            )
            part["ETag"] = reply["ETag"]

        async def complete() -> None:
            await bucket.send(
                "complete_multipart_upload",
                Key=key,
                UploadId=upload_id,
                MultipartUpload={"Parts": parts},
                IfNoneMatch="*",
            )

        await for_each(parts, send_part, at_once=TRANSFERS_AT_ONCE)
        await self._pass_gate()
        await bucket.retry("write", key, complete, size=len(self._view), transfer=True)


async def abort(bucket: Bucket, key: str, upload_id: str) -> None:
    try:
        await bucket.call("clean up", "abort_multipart_upload", Key=key, UploadId=upload_id)
    except S3Rejected as error:
        if not error.absent:
            raise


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
    if await head(bucket, upload["Key"]) is not None:
        return True
    times = [upload["Initiated"]] if "Initiated" in upload else []
    marker = 0
    while True:
        try:
            page = await bucket.call(
                "clean up",
                "list_parts",
                Key=upload["Key"],
                UploadId=upload["UploadId"],
                PartNumberMarker=marker,
            )
        except S3Rejected as error:
            if error.absent:
                return False  # it has just ended
            raise
        times += [part["LastModified"] for part in page.get("Parts", ())]
        if not page.get("IsTruncated"):
            break
        marker = page["NextPartNumberMarker"]
    # The service's clock made those times, so ours has no say.
    now = page["ResponseMetadata"]["HTTPHeaders"].get("date")
    if not times or now is None:
        return False
    idle = parsedate_to_datetime(now) - max(times)
    return bool(max(idle.total_seconds(), 0) >= bucket.limits.abandoned_after_s)
