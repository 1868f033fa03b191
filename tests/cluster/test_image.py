"""The Dockerfile, built on a local substitute for the PyTorch image."""

import os
import shutil
from pathlib import Path

from support import ROOT
from support.jobs import shell

# There is no network, so apt-get "installs" the host's curl, and only if it is asked to.
APT_GET = """#!/bin/sh
case " $* " in " install"*" curl "*) cp /host-curl /opt/venv/bin/curl ;; esac
"""
STREAM_FROM_A_URL = """
import functools, http.server, os, subprocess, sys, threading
import webdataset
from PIL import Image
from ddp_tutorial import write_shards

print(os.getuid(), flush=True)
subprocess.run(["ddp-tutorial", "init", "."], check=True)
write_shards([(Image.new("L", (28, 28)), n % 10) for n in range(256)], "shards")
handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="shards")
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
shard = min(name for name in os.listdir("shards") if name.endswith(".tar"))
url = f"http://127.0.0.1:{server.server_port}/{shard}"

print("webdataset read", next(iter(webdataset.WebDataset(url, shardshuffle=False)))["__url__"])
train = ["scripts/07_webdataset.py", "1", "--shards", url, "--test_shards", url]
subprocess.run([sys.executable, *train], check=True)
"""


def as_in_the_official_image():
    """Options that hide the host's curl, which the substitute would get with the host's /usr."""
    Path("apt-get").write_text(APT_GET)
    Path("apt-get").chmod(0o755)
    Path("nothing").touch()
    curl = shutil.which("curl", path="/usr/bin")
    files = {"/usr/bin/apt-get": "apt-get", curl: "nothing", "/host-curl": curl}
    return [f"--volume={Path(source).absolute()}:{path}:ro" for path, source in files.items()]


def test_the_image_builds_and_trains_from_a_url_as_a_non_root_user():
    shell("ip", "link", "set", "lo", "up")
    for folder in ("/var/lib", "/run"):  # This mount namespace is the test's own.
        private = Path(os.environ["WORK"], "image", folder[1:])
        private.mkdir(parents=True)
        shell("mount", "--bind", private, folder)
    mounts = shell(Path(__file__).with_name("base_image.sh"), "localhost/base").splitlines()
    options = ["--isolation=chroot", *(f"--volume={folder}:{folder}:ro" for folder in mounts)]
    options += as_in_the_official_image()
    shell(
        "buildah",
        "bud",
        "--pull-never",
        "--build-arg=BASE=localhost/base",
        "-t",
        "ours",
        *options,
        ROOT,
    )
    container = shell("buildah", "from", "--pull-never", "localhost/ours").strip()
    output = shell("buildah", "run", *options, container, "python", "-c", STREAM_FROM_A_URL)
    assert int(output.split()[0]) > 0 and "Test accuracy" in output
    assert "webdataset read http://127.0.0.1:" in output
