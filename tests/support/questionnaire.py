"""Take the workshop's questionnaire in a browser page."""

import yaml
from playwright.sync_api import expect

from ddp_tutorial.course.lessons import find_lesson, lesson_title
from ddp_tutorial.course.questionnaire import QUESTIONS

ALL_QUESTIONS = yaml.safe_load(QUESTIONS.read_text())
TOTAL = len(ALL_QUESTIONS)
BEFORE, AFTER = 0, 1


def titles(numbers):
    return [lesson_title(find_lesson(number)) for number in numbers]


def take_questionnaire(page, which_round, right_answers, reload_at=None):
    """Answer the first `right_answers` questions correctly, and return the scores that are shown.

    Every answer is double-clicked, to check that the second click does not skip the explanation.
    The page is reloaded after the answer to question `reload_at`.
    """
    form = page.locator(".questionnaire")
    form.get_by_role("button").nth(which_round).dblclick()
    for number, question in enumerate(ALL_QUESTIONS):
        (right,) = [answer for answer in question["answers"] if answer.get("right")]
        wrong = next(answer for answer in question["answers"] if answer is not right)
        chosen = right if number < right_answers else wrong
        form.get_by_role("button", name=chosen["text"], exact=True).dblclick()
        text = form.inner_text()
        if number == reload_at:
            page.reload()
            assert form.inner_text() == text
        assert f"See {' and '.join(titles(question['lessons']))}." in text
        assert [answer for answer in question["answers"] if answer["why"] in text] == [chosen]
        assert form.locator("button:enabled").all_inner_texts() == ["Next"]
        is_corrected = f"The right answer: {right['text']}" in text
        assert is_corrected == (which_round == AFTER and chosen is wrong)
        expect(form.get_by_role("button", name="Next")).to_be_in_viewport()
        form.get_by_role("button", name="Next").click()
    missed = ALL_QUESTIONS[right_answers:]
    numbers = sorted({number for question in missed for number in question["lessons"]})
    assert form.locator("li > :is(a, strong)").all_inner_texts() == titles(numbers)
    listed = set(form.locator("li li").all_inner_texts())
    assert listed == {question["question"] for question in missed}
    return form.locator("h3").all_inner_texts()
