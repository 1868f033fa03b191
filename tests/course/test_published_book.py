"""The whole book, copied away from where it was built, and read from file:// with no network."""

import shlex
import shutil
import sys
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
import yaml
from bs4 import BeautifulSoup
from filelock import FileLock
from playwright.sync_api import expect

from ddp_tutorial.course.book.building import build_book
from ddp_tutorial.course.lessons import find_lesson, read_cells
from support import ROOT, SCRIPTS
from support.book import save_downloads
from support.lessons import LESSONS
from support.questionnaire import AFTER, BEFORE, TOTAL, take_questionnaire

# These tests need every lesson's outputs, so on their own they execute all the lessons first.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]
PHONE = {"width": 390, "height": 844}
TEMPLATES = sorted(SCRIPTS.glob("templates/*.py"))


@pytest.fixture(scope="session")
def book(executions):
    for lesson in reversed(LESSONS):  # Another worker may be executing them in forward order.
        executions.notebook(lesson)
    copy, warnings = executions.folder / "on a stick é", executions.folder / "warnings.txt"
    with FileLock(executions.folder / "book.lock"):
        if not copy.exists():
            warnings.write_text("\n".join(build_book(executions.build)))
            shutil.copytree(executions.build, copy)
    return copy


@pytest.fixture
def read(book, offline_page):
    offline_page.emulate_media(reduced_motion="reduce")  # A click waits for smooth scrolling.

    def go_to(address):
        offline_page.goto(f"{book.as_uri()}/{address}")
        return offline_page

    return go_to


@cache
def parsed(path):
    return BeautifulSoup(path.read_text(), "html.parser")


@cache
def attributes(path):
    """Each tag's attributes. For a whole book, this is several times faster than `parsed`."""
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, pairs: found.append(dict(pairs))
    parser.feed(path.read_text())
    return found


def pages_of(book):
    pages = sorted(book.glob("*.html"))
    return [page for page in pages if not page.name.endswith(".slides.html")]


def download(page, text):
    with page.expect_download(timeout=30_000) as started:
        page.locator("article a.download", has_text=text).first.click()
    saved = Path(started.value.suggested_filename)
    started.value.save_as(saved)
    return saved


def test_the_build_has_no_warning(book, executions):
    assert (executions.folder / "warnings.txt").read_text() == ""


def test_no_link_or_image_is_broken(book):
    broken, followed = [], 0
    for page in book.glob("*.html"):
        for tag in attributes(page):
            if "href" not in tag and "src" not in tag:
                continue
            link = urlsplit(tag.get("href") or tag.get("src") or "")
            if link.scheme:
                assert link.scheme in ("https", "data"), (page.name, link)
                continue
            target = book / unquote(link.path) if link.path else page
            followed += 1
            is_there = is_file_in(book, target)
            if not is_there or (link.fragment and unquote(link.fragment) not in anchors(target)):
                broken.append((page.name, link.geturl()))
    assert followed > 1000 and not broken


@cache
def is_file_in(book, target):
    return target.is_file() and book.resolve() in target.resolve().parents


@cache
def anchors(page):
    return {tag["id"] for tag in attributes(page) if "id" in tag}


def test_it_contains_no_local_path_or_placeholder(book, executions):
    folders = [executions.folder.parent, Path(sys.prefix, "lib"), Path(sys.prefix, "bin")]
    folders += [ROOT / name for name in ("ddp_tutorial", "notebooks", "tests")]
    for path in filter(Path.is_file, book.rglob("*")):
        content = path.read_bytes()
        assert not [folder for folder in folders if f"{folder}/".encode() in content], path
        assert b"URL_OF_THIS_REPOSITORY" not in content, path


def test_the_sidebar_has_every_notebook_template_and_page_of_the_manual(book):
    sidebar = parsed(book / "04_multi_gpu.html").select(".bd-docs-nav a")
    listed = {link["href"] for link in sidebar} | {"04_multi_gpu.html"}
    assert {f"{lesson.stem}.html" for lesson in LESSONS} <= listed
    assert {f"docs-{path.stem}.html" for path in ROOT.glob("docs/*.md")} <= listed
    assert {f"templates-{path.stem}.html" for path in TEMPLATES} <= listed


def test_each_term_of_the_glossary_links_to_its_lesson(book):
    rows = parsed(book / "docs-glossary.html").select("tbody tr")
    assert len(rows) > 70
    for row in rows:
        lessons = row.select("td")[-1]
        numbers = [link["href"][:2] for link in lessons.select("a")]
        assert numbers and numbers == lessons.get_text().split(", ")


def test_a_search_for_no_sync_opens_lesson_11_at_the_match(read):
    page = read("index.html")
    expect(page.locator(".readers li", has_text="I just want a script")).to_be_in_viewport(ratio=1)
    page.keyboard.press("Control+k")
    page.locator("input[name=q]:visible").first.fill("no_sync")
    page.keyboard.press("Enter")
    results = page.locator("#search-results")
    results.get_by_text("Search finished").wait_for()
    assert not results.locator("a[href^='00_setup']").count()
    results.locator("a[href^='11_performance.html']").first.click()
    page.wait_for_url("**/11_performance.html*")
    match = page.locator("article .highlighted").first
    expect(match).to_be_in_viewport(timeout=60_000)
    assert match.inner_text() == "no_sync" and page.evaluate("scrollY") > 0


def test_a_template_a_notebook_and_each_kind_of_job_file_can_be_downloaded(read):
    script = download(read("templates-train_ddp.html"), "Download train_ddp.py")
    assert script.name == "train_ddp.py"
    assert script.read_bytes() == (SCRIPTS / "templates/train_ddp.py").read_bytes()
    for lesson in (LESSONS[4], LESSONS[-2]):
        saved = download(read(f"{lesson.stem}.html"), "Download the notebook")
        original, downloaded = (nbformat.read(path, as_version=4).cells for path in (lesson, saved))
        assert saved.name == lesson.name
        assert [cell.source for cell in downloaded] == [cell.source for cell in original]
    page, manifest = read("scripts-README.html"), next(SCRIPTS.glob("kubernetes/*.yaml"))
    assert download(page, manifest.name).read_bytes() == manifest.read_bytes()
    original = (SCRIPTS / "slurm/train_ddp.sbatch").read_text()
    expected = original.replace("scripts/templates/train_ddp.py", "train_ddp.py")
    assert download(page, "train_ddp.sbatch").read_text() == expected


def script_of(batch_script):
    (line,) = [line for line in batch_script.read_text().splitlines() if line.startswith("    -- ")]
    return shlex.split(line)[1]


def test_every_batch_script_runs_a_script_that_its_page_offers(book):
    pages = [*book.glob("templates-*.html"), *book.glob("slurm-*.html")]
    assert len(pages) == len(TEMPLATES) + len(list(SCRIPTS.glob("slurm/*.sbatch")))
    for page in pages:
        folder = Path(page.stem)
        save_downloads(page, folder)
        (batch_script,), (script,) = folder.glob("*.sbatch"), folder.glob("*.py")
        assert script_of(batch_script) == script.name
        manifests = list(folder.glob("*.yaml"))
        assert len(manifests) == (3 if page.name.startswith("templates-") else 0)
        for manifest in manifests:
            objects = yaml.safe_load_all(manifest.read_text())
            assert {script.name: script.read_text()} in [item.get("data") for item in objects]
            assert "claimName: results" in manifest.read_text()
    assert (
        "--nnodes=1 --nproc-per-node=1"
        in Path("templates-train_single/train_single.sbatch").read_text()
    )


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
def test_a_templates_page_shows_the_whole_file_and_its_diff(book, template):
    page = parsed(book / f"templates-{template.stem}.html")
    assert page.select_one("#the-whole-file pre").get_text() == template.read_text()
    inherits = template.stem != "train_single"
    assert bool(page.select("#the-diff .gi")) == inherits


def test_the_copy_button_gives_the_whole_script(read):
    page = read("04_multi_gpu.html#exported-script")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator("#exported-script pre").hover()
    page.locator("#exported-script .copybtn").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.strip() == (SCRIPTS / "04_multi_gpu.py").read_text().strip()


def test_hints_solutions_and_hidden_code_can_be_expanded(read):
    page = read("03_ddp_from_scratch.html")
    for label in ("Hint", "Solution", "Code: "):
        summary = page.locator("article summary", has_text=label).first
        fold = summary.locator("..")
        closed = fold.bounding_box()["height"]
        summary.click()
        assert closed < 60 and fold.bounding_box()["height"] > closed + 20


def test_a_hidden_cell_is_labelled_with_its_first_comment(book):
    labels = parsed(book / "03_ddp_from_scratch.html").select(".cell summary")
    cells = read_cells(find_lesson("03"))
    comments = [cell["source"].splitlines()[0] for cell in cells if "hide-input" in cell["tags"]]
    assert comments
    for comment in comments:
        assert any(comment.removeprefix("# ") in label.get_text() for label in labels)


def test_a_table_that_a_cell_displays_is_a_table(book):
    assert parsed(book / "16_other_peoples_code.html").select(".cell_output table")


def test_each_notebook_has_a_deck_and_each_solution_is_in_its_lesson(book):
    ids = set()
    for lesson in LESSONS:
        assert (book / f"{lesson.stem}.slides.html").exists()
        ids |= anchors(book / f"{lesson.stem}.html")
    assert {f"solution-{path.stem}" for path in ROOT.glob("notebooks/solutions/*.py")} <= ids


def test_the_questionnaire_works_as_a_page_and_as_a_slide(read):
    scores = take_questionnaire(read("questionnaire.html"), BEFORE, right_answers=0, reload_at=3)
    assert scores[BEFORE] == f"Before the workshop: 0 of {TOTAL}"
    page = read("questionnaire.slides.html#/2")
    scores = take_questionnaire(page, AFTER, right_answers=7)
    assert scores[AFTER] == f"After the workshop: 7 of {TOTAL}"
    page.reload()
    lesson = page.locator(".questionnaire li a").first.get_attribute("href")
    assert lesson == "06_fault_tolerance.html"


def test_the_chosen_theme_applies_to_other_pages_and_to_slides(read):
    page = read("index.html")
    assert page.locator("html").get_attribute("data-theme") == "light"
    page.locator(".theme-switch-button:visible").first.click()
    if page.locator("html").get_attribute("data-theme") != "dark":  # Newer themes open a menu.
        page.locator(".theme-change-button[data-mode=dark]:visible").click()
    for address in ("docs-check.html", "opening.slides.html"):
        assert read(address).locator("html").get_attribute("data-theme") == "dark"


def test_no_page_is_wider_than_a_phone_even_with_everything_expanded(book, read, offline_page):
    offline_page.set_viewport_size(PHONE)
    width = """() => {
        for (const fold of document.querySelectorAll("article details")) fold.open = true;
        return document.documentElement.scrollWidth;
    }"""
    widths = {page.name: read(page.name).evaluate(width) for page in pages_of(book)}
    assert len(widths) > 40
    assert not {name: width for name, width in widths.items() if width > PHONE["width"]}


def test_on_a_phone_the_drawers_lead_to_a_lesson_and_to_a_section(read, offline_page):
    offline_page.set_viewport_size(PHONE)
    page = read("index.html")
    expect(page.locator(".readers li", has_text="I just want a script")).to_be_in_viewport(ratio=1)
    page.locator(".primary-toggle:visible").click()
    page.locator("dialog[open] a", has_text="DDP from scratch").click(timeout=30_000)
    page.wait_for_url("**/03_ddp_from_scratch.html")
    page.locator(".secondary-toggle:visible").click()
    section = page.locator("dialog[open] .toc-h2 > a").nth(2)
    anchor = section.get_attribute("href")
    section.click()
    expect(page.locator(f"{anchor} > h2")).to_be_in_viewport(timeout=60_000)
    assert not page.locator("dialog[open]").count()


def test_on_a_phone_code_scrolls_output_wraps_and_a_plot_stays_legible(read, offline_page):
    offline_page.set_viewport_size(PHONE)
    code = read("templates-train_ddp.html").locator("#the-whole-file pre")
    assert code.evaluate("pre => getComputedStyle(pre).whiteSpace") == "pre"
    assert code.evaluate("pre => { pre.scrollLeft = 100; return pre.scrollLeft }") == 100
    page = read("02_collectives.html")
    overflows = "outputs => outputs.map(pre => pre.scrollWidth - pre.clientWidth)"
    assert max(page.locator(".cell_output .stream pre").evaluate_all(overflows)) == 0
    plot = page.locator(".cell_output img").first
    assert plot.bounding_box()["width"] > PHONE["width"]
    plot.click()
    page.wait_for_url("**/*.png")
    assert page.locator("img").evaluate("image => image.naturalWidth") > 2 * PHONE["width"]
