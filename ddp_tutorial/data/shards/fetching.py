"""Opening a local or remote file for reading."""

import io
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from ddp_tutorial.data.shards.locations import HEADERS_VARIABLE, Location
from ddp_tutorial.errors import UsageError

STALL_SECONDS = 60
BUFFER_BYTES = 1 << 16
REINDEX_ADVICE = "Restore the shard, or run `ddp-tutorial index` again."


class HttpStatusError(UsageError):
    """An HTTP status that a retry would not change, such as 404."""

    status = 0


def open_location(location: Location, size: int | None = None) -> io.BufferedReader:
    """Open a path or URL. A remote file's size is checked against `size`, if that is given.

    webdataset's opener is not used, because it cuts paths at # and runs `pipe:` URLs as commands.
    """
    if not location.is_remote:
        return open(location.address, "rb")
    validate_request(location)
    try:
        # Imported here, so that local shards work without requests.
        from ddp_tutorial.data.shards.http_file import HttpFile
    except ModuleNotFoundError as error:
        raise UsageError(
            f"Reading {location} needs the package {error.name}. Run `pip install requests`."
        ) from None
    return io.BufferedReader(HttpFile(location, size, timeout=STALL_SECONDS), BUFFER_BYTES)


def validate_request(location: Location) -> None:
    """Reject a malformed URL or header. requests would too, but its errors quote the secret."""
    if not has_valid_host(location.address):
        raise UsageError(
            "A URL has an invalid host or port. In a password, write /?# as %2F%3F%23."
        )
    if not are_valid_headers(location.headers):
        raise UsageError(
            "An HTTP header must be a name and one line of ASCII. Write headers={'Authorization': "
            f"'Bearer TOKEN'}}, or {HEADERS_VARIABLE}='Authorization: Bearer TOKEN'."
        )


def has_valid_host(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def are_valid_headers(headers: object) -> bool:
    return isinstance(headers, Mapping) and all(
        re.fullmatch(r"[\w-]+", str(name), re.ASCII)
        and isinstance(value, str)
        and re.fullmatch(r"[ -~]+", value.strip())
        for name, value in headers.items()
    )
