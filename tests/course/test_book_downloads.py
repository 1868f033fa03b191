"""How a reader gets the course from the book, and the names of its pages. No lesson is executed."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path, PurePosixPath

import pytest
from nbformat.v4 import new_markdown_cell, new_notebook

from ddp_tutorial.course.book import address, building, setup_page
from ddp_tutorial.course.book.contents import Contents, book_files
from ddp_tutorial.course.book.executed import notebook_page_name, save_executed
from ddp_tutorial.course.init import course_files
from ddp_tutorial.course.lessons import read_cells
from support import ROOT

PUBLIC = "https://example.org/team/course.git"
SETUP = (ROOT / "docs/setup.md").read_text()


@pytest.mark.parametrize(
    "url, expected",
    [
        (PUBLIC, PUBLIC),
        ("https://me:se@cret@example.org/team/course.git", PUBLIC),
        ("https://token@example.org/team/course.git", PUBLIC),
        ("git@example.org:team/course.git", PUBLIC),
        ("ssh://git@example.org:2222/team/course.git", PUBLIC),
        (f"{PUBLIC}?token=secret", None),
        ("https://me:se/cret@example.org/team/course.git", None),
        ("https://example.org/$(id)", None),
        ("me@example.org:/home/me/course", None),
        ("http://localhost:3000/course", None),
        ("http://127.0.0.1/course", None),
        ("file:///home/me/course", None),
        ("/home/me/course", None),
        ("../course.git", None),
        ("", None),
    ],
)
def test_an_address_has_no_credentials_and_is_not_local(url, expected):
    assert address.public_address(url) == expected


def test_a_clones_book_gives_its_origin(monkeypatch, tmp_path):
    subprocess.run(["git", "init", "-q"], check=True)
    origin = "https://me:secret@example.org/team/course.git"
    subprocess.run(["git", "remote", "add", "origin", origin], check=True)
    monkeypatch.setattr(address, "packaged_course", lambda: tmp_path)
    page = setup_page.with_ways_to_get_the_course(SETUP, Contents({}, {}), tmp_path)
    assert f'%pip install "git+{PUBLIC}"' in page and f"<{PUBLIC}>" in page
    assert "secret" not in page and "URL_OF" not in page and not list(tmp_path.glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_installs_and_holds_the_course_and_can_write_itself_again(monkeypatch, tmp_path):
    monkeypatch.setattr(setup_page, "repository_address", lambda: None)
    Path("key.pem").write_text("Left in the clone.")
    files = book_files() | {PurePosixPath("notebooks/key.pem"): Path("key.pem")}
    page = setup_page.with_ways_to_get_the_course(SETUP, Contents(files, {}), tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert f'pip install "./{wheel.name}"' in page and "URL_OF" not in page
    names = zipfile.ZipFile(wheel).namelist()
    tracked = subprocess.check_output(["git", "-C", ROOT, "ls-files", "ddp_tutorial"], text=True)
    assert set(tracked.splitlines()) <= set(names) and not any("key.pem" in name for name in names)

    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, wheel], check=True)
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(["site/bin/ddp-tutorial", "init", "course"], env=installed, check=True)
    for path, content in course_files().items():
        if path.suffix == ".ipynb":
            assert read_cells("course" / path) == read_cells(ROOT / path)
        else:
            assert ("course" / path).read_bytes() == content

    again = """
from pathlib import Path
from ddp_tutorial.course.book import contents, setup_page, wheel
assert "site" in wheel.PACKAGE.parts
setup_page.with_ways_to_get_the_course("", contents.Contents(contents.book_files(), {}), Path())
"""
    subprocess.run([sys.executable, "-c", again], cwd="course", env=installed, check=True)
    assert Path("course", wheel.name).read_bytes() == wheel.read_bytes()


@pytest.mark.slow
def test_odd_names_and_titles_stay_text(monkeypatch):
    monkeypatch.setattr(building, "book_files", dict)
    names = ["draft <v2>", "draft 'v2'", "50% #1?", "a[0]*", " b  &amp; ", "c.slides", "d.md", "c"]
    for number, name in enumerate(names):
        cells = [new_markdown_cell(f"# Title {number} `<script>T()</script>`")]
        save_executed(new_notebook(cells=cells), Path(f"{name}.ipynb"), Path("build"))
    building.build_book(Path("build"))
    for number, name in enumerate(names):
        page = Path("build", f"{notebook_page_name(Path(f'{name}.ipynb'))}.html").read_text()
        assert f"<title>Title {number}" in page and "'v2'" not in page
        assert f"Title {number}" in Path("build/index.html").read_text()
    assert not [page for page in Path("build").glob("*.html") if "<script>T()" in page.read_text()]
