"""The Dockerfile, built on a local substitute for the PyTorch image."""

import os
from pathlib import Path

from support import ROOT
from support.jobs import shell


def test_the_image_builds_and_trains_as_a_non_root_user():
    shell("ip", "link", "set", "lo", "up")
    for folder in ("/var/lib", "/run"):  # This mount namespace is the test's own.
        private = Path(os.environ["WORK"], "image", folder[1:])
        private.mkdir(parents=True)
        shell("mount", "--bind", private, folder)
    mounts = shell(Path(__file__).with_name("base_image.sh"), "localhost/base").splitlines()
    options = ["--isolation=chroot", *(f"--volume={folder}:{folder}:ro" for folder in mounts)]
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
    script = "id -u; ddp-tutorial init . && python scripts/07_webdataset.py 1"
    output = shell("buildah", "run", *options, container, "/bin/sh", "-c", script)
    assert int(output.split()[0]) > 0 and "Test accuracy" in output
