"""Minimal Python environments, built without the network."""

import importlib.metadata
import venv

from packaging.requirements import Requirement


def with_requirements(names):
    """Return these installed distributions and all their dependencies, by name."""
    found, wanted = {}, [Requirement(name) for name in names]
    while wanted:
        asked = wanted.pop()
        package = importlib.metadata.distribution(asked.name)
        for extra in ("", *asked.extras):
            if (package.name, extra) not in found:
                found[package.name, extra] = package
                needs = [Requirement(text) for text in package.requires or ()]
                wanted += [r for r in needs if not r.marker or r.marker.evaluate({"extra": extra})]
    return {package.name: package for package in found.values()}


def environment_with_only(folder, names):
    """Create a virtual environment with only these distributions and their dependencies."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    for package in with_requirements(names).values():
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    return folder / "bin/python"
