"""The helper, meaning the part of this package that training scripts import, as a zip file.

Python can import from a zip file on PYTHONPATH, so a pod can run a numbered script in an image
that does not have this package installed.
"""

import io
import zipfile
from pathlib import Path

import ddp_tutorial

PACKAGE_FOLDER = Path(ddp_tutorial.__file__).parent
HELPER_MODULES = ("__init__", "errors", "files", "machine", "world", "devices", "models")
HELPER_PACKAGES = ("data", "training")


def build_helper_zip() -> bytes:
    """Zip the helper's Python files. The sample images are too large for a ConfigMap.

    The order, dates and file attributes are fixed, so the same source gives the same manifest.
    """
    paths = [PACKAGE_FOLDER / f"{name}.py" for name in HELPER_MODULES]
    for name in HELPER_PACKAGES:
        paths += (PACKAGE_FOLDER / name).rglob("[!.]*.py")
    names = sorted(path.relative_to(PACKAGE_FOLDER).as_posix() for path in paths)

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            if "/." in name:  # A hidden folder, such as .ipynb_checkpoints.
                continue
            entry = zipfile.ZipInfo(f"ddp_tutorial/{name}", date_time=(1980, 1, 1, 0, 0, 0))
            entry.create_system = 3  # Unix. The default depends on the operating system.
            entry.external_attr = 0o644 << 16
            source = (PACKAGE_FOLDER / name).read_text(encoding="utf-8")
            archive.writestr(entry, source, zipfile.ZIP_DEFLATED, compresslevel=9)
    return buffer.getvalue()


def defining_module(name: str) -> str:
    """Resolve a public name such as `ddp_tutorial.fit` to its module. Return others unchanged."""
    package, _, rest = name.partition(".")
    if package == "ddp_tutorial" and rest in ddp_tutorial._MODULES:
        return f"ddp_tutorial.{ddp_tutorial._MODULES[rest]}"
    return name


def is_in_helper(name: str) -> bool:
    """Whether the zip file can satisfy the import of a dotted name from this package."""
    parts = defining_module(name).split(".")
    return len(parts) == 1 or parts[1] in HELPER_MODULES + HELPER_PACKAGES
