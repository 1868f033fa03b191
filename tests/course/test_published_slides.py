"""The slide decks. The slow tests open them in Chromium at 1280 by 720, with no network."""

import re
from pathlib import Path, PurePosixPath

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from ddp_tutorial.course.book.contents import Contents, book_files
from ddp_tutorial.course.slides.deck import write_decks
from ddp_tutorial.course.slides.listings import Excerpt
from ddp_tutorial.course.slides.outputs import other_outputs
from support import ROOT
from support.decks import deck_problems, measure_slides
from support.lessons import LESSONS, each_lesson

LONG = "\n".join(f"line_{number} = {number}" for number in range(60))
QUIZ = new_notebook(
    cells=[
        new_code_cell(LONG),
        new_markdown_cell("> **Predict.** What is six sevens?"),
        new_code_cell("print(6 * 7)", outputs=[new_output("stream", text="42 <b>\n")]),
    ]
)
ASKED, ANSWERED = "```predict six sevens\n```", "```output print(\n```"


def quiz_deck(*bodies):
    """Write a deck for QUIZ with one slide per body. Return its path and the warnings."""
    slides = [
        f"## Slide {number}\n\n{body}\n\nNotes:\nNote {number}.\n"
        for number, body in enumerate(bodies, start=1)
    ]
    Path("quiz.md").write_text("\n".join(slides))
    outline = Path("notebooks/slides/quiz.md")
    warnings = write_decks(Path(), Contents({outline: Path("quiz.md")}, {"quiz": QUIZ}))
    return Path("quiz.slides.html"), warnings


def test_every_notebook_has_an_outline():
    outlines = {path.stem for path in ROOT.glob("notebooks/slides/*.md")}
    assert outlines == {lesson.stem for lesson in LESSONS}


@pytest.mark.slow
@each_lesson
def test_every_slide_is_legible_and_no_answer_comes_early(lesson, executions, offline_page):
    executions.notebook(lesson)
    notebook = nbformat.read(executions.build / "executed" / lesson.name, as_version=4)
    assert not write_decks(Path(), Contents(book_files(), {lesson.stem: notebook}))
    deck = Path(f"{lesson.stem}.slides.html")
    assert not deck_problems(measure_slides(offline_page, deck), notebook)


@pytest.mark.slow
@pytest.mark.parametrize(
    "bodies, problem",
    [
        ([f"{ASKED}\n{ANSWERED}", ANSWERED], "shows a Predict with its answer"),
        ([ASKED, "Later.", ANSWERED], "the next slide does not answer"),
        ([ANSWERED], "has 0 of the lesson's 1 Predicts"),
        ([ASKED, ANSWERED, "```code line_0\n```"], "is cut off"),
        ([ASKED, ANSWERED, '<p style="font-size: 17px">Small</p>'], "has text of 17.0 px"),
        ([ASKED, ANSWERED, "![An image](absent.png)"], "does not load"),
    ],
)
def test_deck_problems_finds_each_kind_of_problem(bodies, problem, offline_page):
    deck, _ = quiz_deck(*bodies)
    (found,) = deck_problems(measure_slides(offline_page, deck), QUIZ)
    assert problem in found


@pytest.mark.slow
def test_an_excerpt_is_highlighted_and_output_is_escaped(offline_page):
    part = "```code line_0\nfrom: line_20\nto: line_22\nmark: line_21\n```"
    deck, warnings = quiz_deck(ASKED, ANSWERED, part)
    slides = measure_slides(offline_page, deck)
    assert not warnings and not deck_problems(slides, QUIZ)
    assert slides[1]["quoted"][0]["text"] == "42 <b>"
    shown = offline_page.locator(".present .line").all_inner_texts()
    assert shown == ["line_20 = 20", "line_21 = 21", "line_22 = 22"]
    assert offline_page.locator(".present .marked").all_inner_texts() == ["line_21 = 21"]


@pytest.mark.parametrize(
    "quotation, cause",
    [
        ("```code edited away\n```", "0 code cells have that text"),
        ("```figure print(\n```", "that cell has no figure"),
        ("```code line_0\nmark: gone\n```", "no line has 'gone'"),
        ("```code line_0\nform: line_1\n```", "must start with from:"),
        ("```file ../../secret\n```", "no such file"),
    ],
)
def test_a_quotation_that_is_not_found_gives_a_warning(quotation, cause):
    deck, (warning,) = quiz_deck(quotation, ANSWERED)
    assert warning.startswith("notebooks/slides/quiz.md") and cause in warning
    assert "Not in this run" in deck.read_text() and "42 &lt;b&gt;" in deck.read_text()


def test_next_opens_the_next_deck_and_other_links_open_pages():
    links = "[Read](../two.ipynb)\n\nNext: [Two](../two.ipynb) or [Three](../three.ipynb)"
    Path("one.md").write_text(f"## The end\n\n{links}")
    files = {PurePosixPath("notebooks/slides/one.md"): Path("one.md")}
    files[PurePosixPath("notebooks/three.ipynb")] = Path("never_executed.ipynb")
    write_decks(Path(), Contents(files, {"one": QUIZ, "two": QUIZ}))
    found = re.findall(r'<a href="([^"]+)">(\w+)</a>', Path("one.slides.html").read_text())
    assert found == [("two.html", "Read"), ("two.slides.html", "Two"), ("three.html", "Three")]


def test_a_backtick_in_a_fences_info_string_gives_a_warning():
    _, warnings = quiz_deck("```predict `six` sevens\n```")
    assert "allows no backtick" in warnings[0]


def test_an_excerpt_finds_its_lines_among_a_cells_outputs():
    manifest = {"text/markdown": "```yaml\nkind: Job\nname: big\n```"}
    outputs = [new_output("stream", text="Wrote it\n"), new_output("display_data", manifest)]
    (block,) = other_outputs(new_code_cell(outputs=outputs), Excerpt(first="name:"))
    assert "big" in block and "Job" not in block


@pytest.mark.slow
def test_navigation_the_overview_the_theme_and_the_speaker_notes(offline_page):
    page = offline_page
    deck, _ = quiz_deck(*["Some text."] * 7)
    page.goto(deck.absolute().as_uri() + "#/3")
    page.locator(".present h2", has_text="Slide 3").wait_for()
    page.keyboard.press("ArrowRight")
    page.wait_for_url("**#/4")

    page.keyboard.press("Escape")
    page.locator(".overview section", has_text="Slide 6").click()
    page.wait_for_url("**#/6")

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.keyboard.press("t")
    page.reload()
    page.locator(".present h2").wait_for()
    assert background() != light

    assert not page.get_by_text("Note 6.").is_visible()
    with page.expect_popup() as opened:
        page.keyboard.press("s")
    opened.value.locator(".speaker-controls-notes", has_text="Note 6.").wait_for()
    preview = opened.value.frame_locator("#upcoming-slide iframe")
    preview.locator(".present h2", has_text="Slide 7").wait_for()
    assert page.url.endswith("#/6"), "opening the notes does not move the deck"


@pytest.mark.slow
def test_a_notebook_with_no_outline_uses_jupyters_slide_types(offline_page):
    kinds = ["slide", "-", "notes", "skip", "subslide"]
    cells = [
        new_markdown_cell(f"## Of type {kind}", metadata={"slideshow": {"slide_type": kind}})
        for kind in kinds
    ]
    assert not write_decks(Path(), Contents({}, {"mine": new_notebook(cells=cells)}))
    slides = measure_slides(offline_page, Path("mine.slides.html"))
    assert [(slide["heading"], slide["notes"]) for slide in slides] == [
        ("Of type slide", "Of type notes"),
        ("Of type subslide", ""),
    ]
    assert "Of type skip" not in offline_page.content()
