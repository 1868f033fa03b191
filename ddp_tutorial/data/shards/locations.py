"""The path or URL of a file, in a form that can be printed without revealing credentials."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, unquote

HEADERS_VARIABLE = "DDP_TUTORIAL_HEADERS"
ShardNames = str | Path | Sequence[str | Path]


def is_url(address: str) -> bool:
    return address.lower().startswith(("http://", "https://"))


def redact(address: str) -> str:
    """Remove the user name, password and query from a URL, and the command from a `pipe:`."""
    if address.startswith("pipe:"):
        return "pipe:..."
    if "://" not in address:
        return address
    # Text after the colon that is not a port is a password, even if it has an unescaped / or ?.
    address = re.sub(r"://[^/:\[]*:(?![\d{},.]*/)[^@]*@", "://", address, count=1)
    address = address.partition("?")[0]
    return re.sub(r"://[^/]*@", "://", address, count=1)


def file_name(address: str) -> str:
    if is_url(address):
        return unquote(redact(address).rpartition("/")[2])
    return os.path.basename(address)


@dataclass(frozen=True, repr=False)
class Location:
    """A path or URL, with the HTTP headers needed to open it. Its str and repr are redacted."""

    address: str
    headers: Mapping[str, str] = field(compare=False)

    def __repr__(self) -> str:
        return redact(self.address)

    @property
    def is_remote(self) -> bool:
        return is_url(self.address)

    @property
    def name(self) -> str:
        return file_name(self.address)

    def with_address(self, address: str) -> "Location":
        return replace(self, address=address)

    def with_name(self, name: str) -> "Location":
        """Return another file in the same folder. The query is kept: it may sign the folder."""
        if not self.is_remote:
            return self.with_address(os.path.join(os.path.dirname(self.address), name))
        path, separator, query = self.address.partition("?")
        folder = path.rpartition("/")[0]
        return self.with_address(f"{folder}/{quote(name)}{separator}{query}")

    def without_query(self) -> "Location":
        if not self.is_remote:
            return self
        return self.with_address(self.address.partition("?")[0])


def headers_from_environment() -> dict[str, str]:
    headers = {}
    for line in os.environ.get(HEADERS_VARIABLE, "").splitlines():
        if line.strip():
            name, _, value = line.partition(":")
            headers[name.strip()] = value
    return headers


def as_locations(names: ShardNames, headers: Mapping[str, str] | None = None) -> list[Location]:
    if headers is None:
        headers = headers_from_environment()
    if isinstance(names, str | Path):
        names = [names]
    locations = []
    for name in names:
        address = os.path.expanduser(str(name))
        # Add a slash after a bare host name, which would otherwise be taken for a file name.
        address = re.sub(r"(?i)^(https?://[^/?]*)(?=\?|$)", r"\1/", address)
        locations.append(Location(address, headers))
    return locations
