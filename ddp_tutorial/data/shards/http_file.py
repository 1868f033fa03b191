"""A file read over HTTP, which reconnects and resumes when the transfer fails."""

import http.client
import io
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import requests
from urllib3 import exceptions as urllib3_errors
from urllib3.util import Retry

from ddp_tutorial.data.shards import http_session
from ddp_tutorial.data.shards.fetching import BUFFER_BYTES, REINDEX_ADVICE, HttpStatusError
from ddp_tutorial.data.shards.locations import HEADERS_VARIABLE, Location
from ddp_tutorial.errors import UsageError

MAX_ATTEMPTS = 5
# Waits 0, 1, 2 and 4 seconds. HttpFile applies this policy itself instead of passing it to an
# HTTPAdapter, because an adapter does not retry a failure in the middle of the body.
RETRY_POLICY = Retry(
    total=MAX_ATTEMPTS - 1, backoff_factor=0.5, status_forcelist={408, 429, *range(500, 600)}
)
# The total wait that a server may ask for in one read. It is longer than Hugging Face's rate-limit
# window of 300 s, and shorter than the process group's timeout of 600 s.
MAX_WAIT_SECONDS = 480
TOKEN_ADVICE = (
    f"Pass a valid token in headers=, or set {HEADERS_VARIABLE}='Authorization: Bearer TOKEN'. "
    "If the URL is signed, the signature may have expired."
)


class RetryableError(Exception):
    """A failure that a retry may fix. Its message contains no secret."""

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class HttpFile(io.RawIOBase):
    """Returns each byte of a remote file once and in order, or raises a UsageError.

    `size` is the size that an index gives, or None. In that case it is taken from the server.
    """

    def __init__(self, location: Location, size: int | None, timeout: float) -> None:
        self.response: requests.Response | None = None
        self.location = location
        self.size = size
        self.timeout = timeout
        self.position = 0
        self.checksum = 0  # The CRC-32 of the bytes returned so far.
        self.version: str | None = None  # The ETag or Last-Modified of those bytes.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        retry = RETRY_POLICY  # Every read has the full budget, so progress resets the count.
        total_wait = 0.0
        while True:
            try:
                with translate_errors(self.location):
                    data = self.read_chunk(len(buffer))
            except RetryableError as error:
                self.disconnect()
                total_wait += error.retry_after
                retry = self.wait_before_retry(retry, error, total_wait)
            else:
                buffer[: len(data)] = data
                return len(data)

    def read_chunk(self, max_bytes: int) -> bytes:
        if self.response is None:
            self.response = http_session.get(self.location, self.position, self.timeout)
            self.check_status(self.response)
            self.resume_at_position(self.response)
        data = read_body(self.response, max_bytes)
        self.position += len(data)
        self.checksum = zlib.crc32(data, self.checksum)
        if not data:
            if self.size is not None and self.position < self.size:
                raise RetryableError(
                    f"the connection closed after {self.position} of {self.size} bytes"
                )
            self.check_size(self.position)
        return data

    def check_status(self, response: requests.Response) -> None:
        status = response.status_code
        if 200 <= status < 300:
            return
        # Use the standard phrase, because the server's own text may repeat the request.
        reason = f"HTTP Error {status}: {http.client.responses.get(status, 'unknown')}"
        if RETRY_POLICY.is_retry("GET", status):
            raise RetryableError(reason, retry_after_seconds(response))
        if status == 416:  # The file now ends before the requested range begins.
            raise self.changed_error()
        advice = TOKEN_ADVICE if status in (401, 403) else "Check that the file is at that URL."
        error = HttpStatusError(f"Cannot read {self.location} ({reason}). {advice}")
        error.status = status
        raise error

    def resume_at_position(self, response: requests.Response) -> None:
        """Make sure that the response continues with the next byte of the same file."""
        start, size = start_and_file_size(response)
        version = response.headers.get("ETag") or response.headers.get("Last-Modified")
        if self.position == 0:
            self.version = version
        elif both_known_and_differ(size, self.size) or both_known_and_differ(version, self.version):
            raise self.changed_error()
        if size is not None:
            self.check_size(size)
        if start != self.position:
            self.skip_to_position(response)

    def skip_to_position(self, response: requests.Response) -> None:
        """The server ignored Range. Skip the bytes already returned, and check that they match."""
        remaining = self.position
        checksum = 0
        while remaining:
            data = read_body(response, min(remaining, BUFFER_BYTES))
            if not data:
                raise RetryableError("the connection closed again, and the server ignores Range")
            remaining -= len(data)
            checksum = zlib.crc32(data, checksum)
        if checksum != self.checksum:
            raise self.changed_error()

    def check_size(self, size: int) -> None:
        if both_known_and_differ(size, self.size):
            raise UsageError(
                f"{self.location} has {size} bytes but the index says {self.size}: the shard is "
                f"damaged, or the index is stale. {REINDEX_ADVICE}"
            )
        self.size = size

    def changed_error(self) -> UsageError:
        return UsageError(
            f"{self.location} changed while it was being read. "
            "Start again when nothing is writing to it."
        )

    def wait_before_retry(self, retry: Retry, error: RetryableError, total_wait: float) -> Retry:
        """Sleep and return the remaining retry budget, or raise a UsageError to give up."""
        if total_wait > MAX_WAIT_SECONDS:
            raise UsageError(
                f"Cannot read {self.location} ({error}). The server asks for a wait longer than "
                f"the limit of {MAX_WAIT_SECONDS} s in all. Start again later."
            ) from None
        try:
            retry = retry.increment("GET")
        except urllib3_errors.MaxRetryError:
            raise UsageError(
                f"Cannot read {self.location} ({error}) after {MAX_ATTEMPTS} attempts. "
                "Check the server and the network, and start again."
            ) from None
        time.sleep(max(error.retry_after, retry.get_backoff_time()))
        return retry

    def disconnect(self) -> None:
        if self.response is not None:
            self.response.close()
        self.response = None

    def close(self) -> None:
        self.disconnect()
        super().close()


def read_body(response: requests.Response, max_bytes: int) -> bytes:
    """Return the bytes that have arrived, without undoing any Content-Encoding."""
    response.raw.enforce_content_length = False  # HttpFile detects an early end, and resumes.
    return response.raw.read1(max_bytes, decode_content=False) or b""


def start_and_file_size(response: requests.Response) -> tuple[int, int | None]:
    """Return the offset at which the body starts, and the size of the whole file if known."""
    match = re.match(r"bytes (\d+)-\d+/(\d+)?", response.headers.get("Content-Range", ""))
    if response.status_code == 206 and match:
        return int(match[1]), int(match[2]) if match[2] else None
    return 0, response.raw.length_remaining


def retry_after_seconds(response: requests.Response) -> float:
    """Return the wait that the server asks for. Retry-After takes precedence over RateLimit."""
    try:
        seconds = RETRY_POLICY.get_retry_after(response.raw)
    except urllib3_errors.InvalidHeader:
        seconds = None
    if seconds is not None:
        return seconds
    return rate_limit_seconds(response.headers.get("RateLimit", ""))


def rate_limit_seconds(header: str) -> float:
    """Return the time until every used-up quota in a RateLimit header is reset.

    Hugging Face sends `"resolvers";r=0;t=55`: no request remains for the next 55 seconds.
    """
    seconds = 0.0
    for quota in header.split(","):
        parameters = dict(re.findall(r";\s*(\w+)=(\d+)", quota))
        if parameters.get("r") == "0" and "t" in parameters:
            seconds = max(seconds, float(parameters["t"]) + 1)  # The server may round down.
    return seconds


def both_known_and_differ(first: object, second: object) -> bool:
    return first is not None and second is not None and first != second


@contextmanager
def translate_errors(location: Location) -> Iterator[None]:
    """Replace the errors of requests and urllib3, whose messages quote the URL with its query."""
    try:
        yield
    except UsageError:
        raise
    except (requests.TooManyRedirects, ValueError) as error:
        raise UsageError(
            f"Cannot read {location} ({type(error).__name__}). "
            "Check the URL, where it redirects to, and the proxy settings."
        ) from None
    except (OSError, urllib3_errors.HTTPError) as error:
        raise RetryableError(describe_failure(error)) from None


def describe_failure(error: BaseException) -> str:
    """Return the text of the underlying socket or TLS error, which does not contain the URL."""
    prefix = "proxy error: " if isinstance(error, requests.exceptions.ProxyError) else ""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and not isinstance(cause, requests.RequestException):
            return f"{prefix}{cause}"
        cause = cause.__cause__ or cause.__context__
    return f"{prefix}{type(error).__name__}"
