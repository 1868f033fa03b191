"""Sending one GET request with `requests`, without leaking the user's credentials."""

import base64
import logging
import ssl
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote, urlsplit

import requests

from ddp_tutorial.data.shards.locations import Location

DEFAULT_PORTS = {"http": 80, "https": 443}

# urllib3 logs each URL with its query, which may hold a signature. Drop those records while one of
# our requests is being sent, and leave the records of the program's other requests alone.
is_sending = ContextVar("is_sending", default=False)
for logger_name in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(logger_name).addFilter(lambda record: not is_sending.get())


def origin(url: str) -> tuple[str, str | None, int | None]:
    """Return the scheme, host and port, which together identify a server."""
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or DEFAULT_PORTS.get(parts.scheme)


class SameOriginSession(requests.Session):
    """A session that sends the user's headers only until a redirect leaves the first origin."""

    def __init__(self, user_headers: dict[str, str]) -> None:
        super().__init__()
        self.user_header_names = list(user_headers)
        # Byte offsets and sizes must refer to the file as it is stored.
        self.headers["Accept-Encoding"] = "identity"
        self.headers.update(user_headers)
        # A session with no auth of its own replaces the Authorization header from ~/.netrc.
        self.auth = lambda request: request
        # Trust the system's certificates, or SSL_CERT_FILE, because many sites add their own CA.
        self.verify = ssl.get_default_verify_paths().cafile or True

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        """Choose the headers for a redirect.

        By default, requests forwards custom headers such as X-Api-Key to any server, and drops a
        Cookie header even on the same server. It also calls this method to look one redirect
        ahead, so the method must not change the session.
        """
        previous = response.request
        is_same_origin = origin(prepared_request.url) == origin(previous.url)
        for name in self.user_header_names:
            if is_same_origin and name in previous.headers:
                prepared_request.headers[name] = previous.headers[name]
            else:
                prepared_request.headers.pop(name, None)

    def rebuild_proxies(self, prepared_request: Any, proxies: Any) -> Any:
        """Choose the proxy again after each redirect, so that no_proxy applies to the new host."""
        return super().rebuild_proxies(prepared_request, {})


def user_headers(location: Location) -> dict[str, str]:
    """Return the location's headers, with a `user:password@` in its URL as basic authentication."""
    headers = {}
    url = urlsplit(location.address)
    if url.username is not None:
        login = unquote(f"{url.username}:{url.password or ''}").encode()
        headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    for name, value in location.headers.items():
        headers[str(name)] = value.strip()
    return headers


def without_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def get(location: Location, start: int, timeout: float) -> requests.Response:
    """Request the file from byte `start` on, and return the response with its body unread.

    Each call has a session of its own, so forked DataLoader workers never share a connection.
    """
    headers = {"Range": f"bytes={start}-"} if start else {}
    reset_token = is_sending.set(True)
    try:
        with SameOriginSession(user_headers(location)) as session:
            return session.get(
                without_login(location.address), headers=headers, stream=True, timeout=timeout
            )
    finally:
        is_sending.reset(reset_token)
