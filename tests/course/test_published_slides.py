"""The decks, in Chromium at 1280 by 720 with no network."""

from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from ddp_tutorial.course.book.contents import Contents, files_for_book
from ddp_tutorial.course.lessons import find_lesson
from ddp_tutorial.course.slides.deck import write_decks
from ddp_tutorial.course.slides.listings import Excerpt
from ddp_tutorial.course.slides.outputs import other_outputs
from support import ROOT
from support.decks import faults_of_a_deck, measure_slides
from support.lessons import LESSONS, each_executed_lesson

LONG = "\n".join(f"line_{number} = {number}" for number in range(60))
QUIZ = new_notebook(
    cells=[
        new_code_cell(LONG),
        new_markdown_cell("> **Predict.** What is six sevens?"),
        new_code_cell("print(6 * 7)", outputs=[new_output("stream", text="42 <b>\n")]),
    ]
)
ASKED, ANSWERED = "```predict six sevens\n```", "```output print(\n```"


def deck_of(lesson, executions):
    """Returns the deck's file, its notebook, and the warnings."""
    executions.notebook(lesson)
    notebook = nbformat.read(executions.build / "executed" / lesson.name, as_version=4)
    warnings = write_decks(Path(), Contents(files_for_book(), {lesson.stem: notebook}))
    return Path(f"{lesson.stem}.slides.html"), notebook, warnings


def quiz_deck(*bodies):
    slides = [f"## Slide\n\n{body}\n\nNotes:\nAsk.\n" for body in bodies]
    Path("quiz.md").write_text("\n".join(slides))
    outline = Path("notebooks/slides/quiz.md")
    warnings = write_decks(Path(), Contents({outline: Path("quiz.md")}, {"quiz": QUIZ}))
    return Path("quiz.slides.html"), warnings


def test_every_notebook_has_an_outline():
    outlines = {path.stem for path in ROOT.glob("notebooks/slides/*.md")}
    assert outlines == {lesson.stem for lesson in LESSONS}


@each_executed_lesson
def test_a_room_can_read_it_and_sees_no_answer_early(lesson, executions, offline_page):
    deck, notebook, warnings = deck_of(lesson, executions)
    assert not warnings
    assert not faults_of_a_deck(measure_slides(offline_page, deck), notebook)


@pytest.mark.parametrize(
    "bodies, fault",
    [
        ([f"{ASKED}\n{ANSWERED}", ANSWERED], "shows a Predict with its answer"),
        ([ASKED, "Later.", ANSWERED], "the next slide does not answer"),
        ([ANSWERED], "has 0 of the lesson's 1 Predicts"),
        ([ASKED, ANSWERED, "```code line_0\n```"], "is cut off"),
        ([ASKED, ANSWERED, '<p style="font-size: 17px">Small</p>'], "has text of 17.0 px"),
        ([ASKED, ANSWERED, "![A picture](absent.png)"], "does not load"),
    ],
)
def test_each_fault_of_a_deck_is_noticed(bodies, fault, offline_page):
    deck, _ = quiz_deck(*bodies)
    (found,) = faults_of_a_deck(measure_slides(offline_page, deck), QUIZ)
    assert fault in found


def test_a_part_of_a_listing_is_marked_and_output_stays_text(offline_page):
    part = "```code line_0\nfrom: line_20\nto: line_22\nmark: line_21\n```"
    deck, warnings = quiz_deck(ASKED, ANSWERED, part)
    slides = measure_slides(offline_page, deck)
    assert not warnings and not faults_of_a_deck(slides, QUIZ)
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
        ("```code line_0\nform: line_1\n```", "is none of from:"),
        ("```file ../../secret\n```", "no such file"),
    ],
)
def test_an_outline_that_no_longer_fits_its_lesson_says_where(quotation, cause):
    deck, (warning,) = quiz_deck(quotation, ANSWERED)
    assert warning.startswith("notebooks/slides/quiz.md") and cause in warning
    assert "Not in this run" in deck.read_text() and "42 &lt;b&gt;" in deck.read_text()


def test_a_backtick_that_would_undo_a_fence_is_named():
    _, warnings = quiz_deck("```predict `six` sevens\n```")
    assert "allows no backtick" in warnings[0]


def test_an_excerpt_finds_its_lines_among_a_cells_outputs():
    manifest = {"text/markdown": "```yaml\nkind: Job\nname: big\n```"}
    outputs = [new_output("stream", text="Wrote it\n"), new_output("display_data", manifest)]
    (block,) = other_outputs(new_code_cell(outputs=outputs), Excerpt(first="name:"))
    assert "big" in block and "Job" not in block


def test_the_address_the_overview_the_theme_and_the_notes(executions, offline_page):
    page, (deck, _, _) = offline_page, deck_of(find_lesson("00"), executions)
    page.goto(deck.absolute().as_uri() + "#/3")
    page.locator(".present h2", has_text="Predict: how many processes?").wait_for()
    page.keyboard.press("ArrowRight")
    page.wait_for_url("**#/4")

    page.keyboard.press("Escape")
    page.locator(".overview section", has_text="Predict: whose basket").click()
    page.wait_for_url("**#/6")

    def paper():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = paper()
    page.keyboard.press("t")
    page.reload()
    page.locator(".present h2").wait_for()
    assert paper() != light

    assert not page.get_by_text("Anyone who has used threads").is_visible()
    with page.expect_popup() as opened:
        page.keyboard.press("s")
    opened.value.locator(".speaker-controls-notes", has_text="Anyone who has used").wait_for()
    preview = opened.value.frame_locator("#upcoming-slide iframe")
    preview.locator(".present h2", has_text="Ranks share nothing").wait_for()
    assert page.url.endswith("#/6"), "opening the notes does not move the deck"


def test_a_notebook_with_no_outline_goes_by_jupyters_slide_types(offline_page):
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
