"""Find the public address of the repository that this copy of the course came from."""

import json
import re
import shutil
import subprocess
from importlib.metadata import distribution

from ddp_tutorial.course.lessons import packaged_course

# Only the host and the path are kept, because a URL may hold a user name, a password or a token.
HOST = r"(?P<host>(?:[a-z0-9-]+\.)+[a-z][a-z0-9-]*)"
PATH = r"(?P<path>\w[\w./~-]*)"
WEB_URL = re.compile(rf"(?P<scheme>https?)://(?:[^/]*@)?{HOST}(?P<port>:\d+)?/{PATH}", re.I | re.A)
SSH_URL = re.compile(rf"ssh://git@{HOST}(?::\d+)?/{PATH}", re.I | re.A)
SCP_URL = re.compile(rf"git@{HOST}:{PATH}", re.I | re.A)


def repository_address() -> str | None:
    """Return the clone's `origin`, or the URL that pip installed from, if a reader could use it."""
    course = packaged_course()
    if (course / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(course), "config", "--get", "remote.origin.url"]
        return public_address(subprocess.run(command, capture_output=True, text=True).stdout)
    origin = json.loads(distribution("ddp-tutorial").read_text("direct_url.json") or "{}")
    is_whole_repository = "vcs_info" in origin and "subdirectory" not in origin
    return public_address(origin["url"]) if is_whole_repository else None


def public_address(url: str) -> str | None:
    """Return a git URL as a web address without credentials, or None for a local or odd one."""
    url = url.strip()
    if found := WEB_URL.fullmatch(url):
        return f"{found['scheme']}://{found['host']}{found['port'] or ''}/{found['path']}"
    if found := SSH_URL.fullmatch(url) or SCP_URL.fullmatch(url):
        return f"https://{found['host']}/{found['path']}"
    return None
