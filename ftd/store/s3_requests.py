"""One S3 request at a time: the client, deadlines, retries and errors in plain words."""

import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import trio
from aiobotocore.config import AioConfig
from aiobotocore.httpxsession import HttpxSession
from aiobotocore.session import get_session
from botocore import exceptions
from botocore.parsers import ResponseParserError

from ftd.store.base import StoreError, StoreLimits

Result = TypeVar("Result")

TRANSFERS_AT_ONCE = 8
_SMALL_CALLS_AT_ONCE = 16
_SLICE_BYTES = 1 << 20

_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_TRANSIENT_CODES = {
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
}
_TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    ResponseParserError,
)
_FAILURES = (exceptions.ClientError, exceptions.BotoCoreError, ResponseParserError)
# The reply to HEAD has no body, so its code is its status.
_NOT_FOUND_CODES = ("NoSuchKey", "NoSuchUpload", "404")
_CREDENTIALS_FIX = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."


class S3Rejected(StoreError):
    """The service answered with an error that trying again will not change."""

    def __init__(self, message: str, status: int, code: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class S3NotFound(S3Rejected):
    """The object, or the multipart upload, does not exist."""


class RequestBody:
    """Sends a buffer in slices. Given bytes, the client would send them line by line."""

    def __init__(self, view: memoryview) -> None:
        self._view = view
        self._position = 0

    def __len__(self) -> int:
        return len(self._view)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, len(self._view))[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        return bytes(self._take(len(self._view) if size is None or size < 0 else size))

    def __aiter__(self) -> "RequestBody":
        return self

    async def __anext__(self) -> memoryview:
        if piece := self._take(_SLICE_BYTES):
            return piece
        raise StopAsyncIteration

    def _take(self, size: int) -> memoryview:
        piece = self._view[self._position : self._position + size]
        self._position += len(piece)
        return piece


class Bucket:
    """Sends requests to one bucket, with limits on how many run at once."""

    def __init__(self, client: Any, name: str, limits: StoreLimits) -> None:
        self.name = name
        self.limits = limits
        self._client = client
        # The pool has room for both, so a ledger call never waits behind a transfer.
        self._transfers = trio.CapacityLimiter(TRANSFERS_AT_ONCE)
        self._small_calls = trio.CapacityLimiter(_SMALL_CALLS_AT_ONCE)

    def url(self, key: str) -> str:
        return f"s3://{self.name}/{key}"

    async def send(self, operation: str, **parameters: Any) -> Any:
        """Makes one attempt at a request."""
        if "Body" in parameters:  # a memoryview, which each attempt reads from its start
            parameters["Body"] = RequestBody(parameters["Body"])
        return await getattr(self._client, operation)(Bucket=self.name, **parameters)

    async def call(
        self, verb: str, operation: str, *, transfer: bool = False, size: int = 0, **parameters: Any
    ) -> Any:
        """Sends a request, with retries. `verb` names the action in an error message."""
        key = parameters.get("Key") or parameters.get("Prefix", "")
        attempt = partial(self.send, operation, **parameters)
        return await self.retry(verb, key, attempt, size=size, transfer=transfer)

    async def pages(
        self, verb: str, operation: str, marker: str, **query: Any
    ) -> AsyncIterator[Any]:
        """Yields each page of a listing. `marker` is the parameter that says where one starts."""
        while True:
            yield (page := await self.call(verb, operation, **query))
            if not page.get("IsTruncated"):
                return
            query[marker] = page[f"Next{marker}"]

    async def retry(
        self,
        verb: str,
        key: str,
        attempt: Callable[[], Awaitable[Result]],
        *,
        size: int = 0,
        transfer: bool = False,
    ) -> Result:
        """Repeats `attempt` after transient errors, with backoff, until a deadline by `size`.

        `transfer` marks a large or slow request, which queues apart from the ledger's calls.
        """
        what = f"Cannot {verb} {self.url(key)}"
        seconds = self.limits.seconds_for(size)
        cause = f"no answer in {seconds:.3g} s"
        backoff_s = self.limits.first_backoff_s
        # A transfer's time starts with its turn; a small call's includes the wait.
        async with self._transfers if transfer else nullcontext():
            with trio.move_on_after(seconds):
                for attempts_left in reversed(range(self.limits.attempts)):
                    try:
                        async with nullcontext() if transfer else self._small_calls:
                            return await attempt()
                    except _FAILURES as error:
                        if not _is_transient(error):
                            raise _permanent_failure(what, error) from error
                        cause = _describe(error)
                    if attempts_left:
                        await trio.sleep(random.uniform(backoff_s / 2, backoff_s))
                        backoff_s = min(2 * backoff_s, self.limits.longest_backoff_s)
        raise StoreError(
            f"{what}: {cause}. Check the network and the service at "
            f"{self._client.meta.endpoint_url} (AWS_ENDPOINT_URL sets it)."
        )


@asynccontextmanager
async def open_bucket(name: str, limits: StoreLimits) -> AsyncIterator[Bucket]:
    config = AioConfig(
        http_session_cls=HttpxSession,  # the only one that runs under trio
        # These would hash on the event loop, and checkpoints have their own digests.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
        retries={"mode": "standard", "total_max_attempts": 1},
        max_pool_connections=TRANSFERS_AT_ONCE + _SMALL_CALLS_AT_ONCE,
        connect_timeout=limits.stall_s,
        read_timeout=limits.stall_s,
        connector_args={"write_timeout": limits.stall_s, "pool_timeout": limits.stall_s},
        warm_up_loader_caches=True,
    )
    stack = AsyncExitStack()
    try:
        with trio.fail_after(max(limits.call_s, StoreLimits().call_s)):
            client = await stack.enter_async_context(
                get_session().create_client("s3", config=config)
            )
    except trio.TooSlowError:
        raise StoreError(
            f"Cannot open s3://{name}: the search for credentials did not end. {_CREDENTIALS_FIX}"
        ) from None
    except (*_FAILURES, ValueError, OSError) as error:
        raise _permanent_failure(f"Cannot open s3://{name}", error) from error
    try:
        yield Bucket(client, name, limits)
    finally:
        with trio.move_on_after(1, shield=True):
            await stack.aclose()


def _status_and_code(error: Any) -> tuple[int, str]:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, error.response.get("Error", {}).get("Code") or str(status)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, exceptions.ClientError):
        status, code = _status_and_code(error)
        return status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES
    return isinstance(error, _TRANSIENT_ERRORS)


def _describe(error: Any) -> str:
    if isinstance(error, exceptions.ClientError):
        status, code = _status_and_code(error)
        message = error.response.get("Error", {}).get("Message") or "no reason given"
        return f"HTTP {status}, {code}: {message.rstrip('.')}"
    if type(error) is exceptions.HTTPClientError:
        return f"the connection broke ({error.kwargs['error']!r})"
    return " ".join(str(error).split()).rstrip(".")


def _permanent_failure(what: str, error: Exception) -> StoreError:
    fix = "Check the location, and the AWS settings for endpoint, region and profile."
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        fix = _CREDENTIALS_FIX
    if not isinstance(error, exceptions.ClientError):
        return StoreError(f"{what}: {_describe(error)}. {fix}")
    status, code = _status_and_code(error)
    if code == "NoSuchBucket":
        fix = "Create the bucket, or correct its name."
    elif status in (401, 403):
        fix = "Check the credentials, and that they may list, read, write and delete there."
    elif status == 501:
        fix = "The service must support conditional writes (If-None-Match)."
    elif status == 507:
        fix = "Free some space there, or keep fewer checkpoints."
    kind = S3NotFound if code in _NOT_FOUND_CODES else S3Rejected
    return kind(f"{what}: {_describe(error)}. {fix}", status, code)
