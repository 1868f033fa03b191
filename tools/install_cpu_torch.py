"""For `make install`: where no GPU can be used, install torch without its 4 GB of CUDA libraries.

Run it with the environment's Python, and the index of CPU builds as its argument. The usual
`pip install` follows, and keeps a torch that it finds.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

PIP = [sys.executable, "-m", "pip"]
SOURCE_SETTING = re.compile(r"\.(index-url|extra-index-url|find-links|no-index)=")
# Linux's driver, WSL's, and Jetson's.
DRIVER_FILES = ("/proc/driver/nvidia", "/usr/lib/wsl/lib/libcuda.so.1", "/etc/nv_tegra_release")


def has_nvidia_driver() -> bool:
    return bool(shutil.which("nvidia-smi")) or any(Path(name).exists() for name in DRIVER_FILES)


def pip_has_own_sources() -> bool:
    """A mirror or a folder of wheels is somebody's decision on where packages come from."""
    environment = os.environ | {"PIP_QUIET": "0"}  # A quiet pip lists nothing.
    listed = subprocess.run(
        [*PIP, "config", "list"], env=environment, capture_output=True, text=True
    )
    return bool(SOURCE_SETTING.search(listed.stdout))


def wants_cpu_build() -> bool:
    if sys.platform != "linux":  # Elsewhere, PyPI's build has no CUDA.
        return False
    return not (importlib.util.find_spec("torch") or has_nvidia_driver() or pip_has_own_sources())


def install_from(index: str) -> None:
    print(
        "There is no NVIDIA driver here, so torch's CPU build will do. If GPU nodes are to use "
        "this environment, remove .venv and run: make install TORCH_CPU_INDEX=",
        flush=True,
    )
    # Their dependencies come from PyPI afterwards. A blocked index should not cost minutes.
    options = ["--no-deps", "--retries=1", "--timeout=20", f"--index-url={index}"]
    if subprocess.run([*PIP, "install", *options, "torch", "torchvision"]).returncode != 0:
        print(f"Could not get the CPU build from {index}. Taking PyPI's, which is 4 GB larger.")


if __name__ == "__main__":
    if sys.argv[1] and wants_cpu_build():
        install_from(sys.argv[1])
