"""Reading a file over HTTP as if the connection never broke."""

import base64
import email.utils
import http.client
import io
import itertools
import re
import string
import time
import urllib.error
import urllib.request
import zlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from ddp_tutorial.data.shards.locations import HEADERS_VARIABLE, Location
from ddp_tutorial.errors import UsageError

STALL_SECONDS = 60
RETRY_PAUSES = (0, 1, 2, 4)  # Seconds before each further try. A new byte starts them afresh.
LONGEST_RETRY_AFTER = 120  # Four such waits still end before the process group's timeout.
FETCH_BYTES = 1 << 16
REINDEX_ADVICE = "Restore the shard, or run `ddp-tutorial index` again."
GIVE_A_TOKEN = (
    f"Give a valid token in headers=, or set {HEADERS_VARIABLE}='Authorization: Bearer TOKEN'. "
    "A signed URL may have expired."
)


class Refused(UsageError):
    """An HTTP status that another try would not change."""

    code = 0


class SameServerRedirects(urllib.request.HTTPRedirectHandler):
    """urllib sends a header on to every server or to none. Ours go to the one that was named."""

    def redirect_request(self, req: urllib.request.Request, *args: Any) -> Any:  # type: ignore[override]
        following = super().redirect_request(req, *args)
        if following and (following.type, following.host) == (req.type, req.host):
            following.unredirected_hdrs.update(req.unredirected_hdrs)
        return following


def check_request(location: Location) -> None:
    """http.client would refuse these too, but it would quote the secret."""
    try:
        has_server = urlsplit(location.address).hostname and urlsplit(location.address).port != 0
    except ValueError:
        has_server = False
    if not has_server:
        raise UsageError("A URL has a bad host or port. In a password, write /?# as %2F%3F%23.")
    if not isinstance(location.headers, Mapping) or not all(
        re.fullmatch(r"[\w-]+", str(name), re.ASCII)
        and isinstance(value, str)
        and re.fullmatch(r"[ -~]+", value.strip())
        for name, value in location.headers.items()
    ):
        raise UsageError(
            "An HTTP header is not a name and one line of ASCII. Write headers={'Authorization': "
            f"'Bearer TOKEN'}}, or {HEADERS_VARIABLE}='Authorization: Bearer TOKEN'."
        )


def send_request(location: Location, start: int) -> http.client.HTTPResponse:
    url = urlsplit(location.address)
    headers = dict(location.headers)
    if url.username is not None:
        login = unquote(f"{url.username}:{url.password or ''}").encode()
        headers = {"Authorization": f"Basic {base64.b64encode(login).decode()}", **headers}
    path = quote(f"{url.path}?{url.query}" if url.query else url.path, safe=string.punctuation)
    request = urllib.request.Request(f"{url.scheme}://{url.netloc.rpartition('@')[2]}{path}")
    if start:
        request.add_header("Range", f"bytes={start}-")
    if not headers:  # This way, an opener that the program has installed is used.
        return urllib.request.urlopen(request, timeout=STALL_SECONDS)
    for name, value in headers.items():
        request.add_unredirected_header(name, value.strip())
    return urllib.request.build_opener(SameServerRedirects).open(request, timeout=STALL_SECONDS)


def seconds_asked_for(error: urllib.error.HTTPError) -> float:
    """Retry-After is seconds, or a date by the server's clock."""
    text = error.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d*)?", text):
        return float(text)
    until = email.utils.parsedate_tz(text)
    if not until:
        return 0
    now = email.utils.parsedate_tz(error.headers.get("Date", ""))
    return email.utils.mktime_tz(until) - (email.utils.mktime_tz(now) if now else time.time())


def both_known_and_differ(one: object, other: object) -> bool:
    return one is not None and other is not None and one != other


class HttpFile(io.RawIOBase):
    """Each byte once and in order, or a UsageError. `size` is what an index says, if known."""

    def __init__(self, location: Location, size: int | None) -> None:
        self.response: http.client.HTTPResponse | None = None
        self.location, self.size = location, size
        self.position, self.checksum = 0, 0
        self.version: str | None = None
        check_request(location)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        for failures in itertools.count():
            try:
                data = self.receive(len(buffer))
                break
            except (OSError, http.client.HTTPException) as error:
                self.disconnect()
                pause = self.pause_or_give_up(error, failures)
            time.sleep(pause)
        buffer[: len(data)] = data
        return len(data)

    def receive(self, most: int) -> bytes:
        if self.response is None:
            self.response = send_request(self.location, self.position)
            self.find_place(self.response)
        data = self.response.read1(most)
        self.position += len(data)
        self.checksum = zlib.crc32(data, self.checksum)
        if not data and self.size is not None and self.position < self.size:
            raise ConnectionError(f"it ended after {self.position} of {self.size} bytes")
        if not data:
            self.expect_size(self.position)
        return data

    def find_place(self, response: http.client.HTTPResponse) -> None:
        """Make sure that the response goes on with the next byte of the same file."""
        start, size = 0, response.length
        part = re.match(r"bytes (\d+)-\d+/(\d+)?", response.headers.get("Content-Range", ""))
        if response.status == 206 and part:
            start, size = int(part[1]), int(part[2]) if part[2] else None
        version = response.headers.get("ETag") or response.headers.get("Last-Modified")
        if self.position == 0:
            self.version = version
        elif both_known_and_differ(size, self.size) or both_known_and_differ(version, self.version):
            raise self.changed()
        if size is not None:
            self.expect_size(size)
        if start != self.position:
            self.read_again(response)

    def read_again(self, response: http.client.HTTPResponse) -> None:
        """The server ignored Range, so pass over what was handed out, which must be the same."""
        left, checksum = self.position, 0
        while left:
            data = response.read1(min(left, FETCH_BYTES))
            if not data:
                raise ConnectionError("it broke again, and the server cannot start in the middle")
            left, checksum = left - len(data), zlib.crc32(data, checksum)
        if checksum != self.checksum:
            raise self.changed()

    def expect_size(self, size: int) -> None:
        if both_known_and_differ(size, self.size):
            raise UsageError(
                f"{self.location} has {size} bytes but the index says {self.size}: the shard is "
                f"damaged, or the index is stale. {REINDEX_ADVICE}"
            )
        self.size = size

    def changed(self) -> UsageError:
        return UsageError(
            f"{self.location} changed while it was read. Start again once it is left alone."
        )

    def pause_or_give_up(self, error: Exception, failures: int) -> float:
        asked = 0.0
        # What the server itself wrote is left out, since it may repeat the request.
        reason = str(error) if isinstance(error, OSError) else type(error).__name__
        if isinstance(error, urllib.error.HTTPError):
            error.close()
            reason = f"HTTP Error {error.code}: {http.client.responses.get(error.code, 'unknown')}"
            asked = seconds_asked_for(error)
            if error.code < 500 and error.code not in (408, 429):
                raise self.refused(error.code, reason) from None
        if asked > LONGEST_RETRY_AFTER:
            raise UsageError(
                f"Cannot read {self.location} ({reason}). The server asks for a wait of "
                f"{asked:.0f} s, and the limit is {LONGEST_RETRY_AFTER} s. Start again later."
            ) from None
        if failures == len(RETRY_PAUSES):
            raise UsageError(
                f"Cannot read {self.location} ({reason}) in {failures + 1} tries. "
                "Check the server and the network, and start again."
            ) from None
        return max(asked, RETRY_PAUSES[failures])

    def refused(self, code: int, reason: str) -> UsageError:
        if code == 416:  # The file now ends before the place that was asked for.
            return self.changed()
        advice = GIVE_A_TOKEN if code in (401, 403) else "Check that the file is at that URL."
        error = Refused(f"Cannot read {self.location} ({reason}). {advice}")
        error.code = code
        return error

    def disconnect(self) -> None:
        if self.response is not None:
            self.response.close()
        self.response = None

    def close(self) -> None:
        self.disconnect()
        super().close()


def open_location(location: Location, size: int | None = None) -> io.BufferedReader:
    """Not webdataset's opener, which cuts paths at # and runs `pipe:` text in a shell."""
    if location.is_remote:
        return io.BufferedReader(HttpFile(location, size), FETCH_BYTES)
    return open(location.address, "rb")
