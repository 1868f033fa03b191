"""Show the questionnaire. It runs in the browser, so a page or a slide needs no kernel."""

import json
from pathlib import Path

import yaml
from IPython.display import display

from ddp_tutorial.course.lessons import lesson_title, lessons_in, packaged_course
from ddp_tutorial.errors import UsageError

QUESTIONS = packaged_course() / "notebooks" / "workshop" / "questions.yaml"


def show_questionnaire(path: str | Path = QUESTIONS) -> None:
    """Ask the questions of a YAML file, one at a time, score them, and list lessons to revisit."""
    questions = yaml.safe_load(Path(path).read_text(encoding="utf-8"))
    lessons = {
        path.name[:2]: {"page": path.stem, "title": lesson_title(path)}
        for path in lessons_in(packaged_course())
    }
    for question in questions:
        numbers = [str(number).zfill(2) for number in question.get("lessons", [])]
        if unknown := set(numbers) - lessons.keys():
            raise UsageError(f"{path} names lesson {min(unknown)}. Use 00 to {max(lessons)}.")
        question["lessons"] = [lessons[number] for number in numbers]
    # Escape "<", so that no text can close the script tag.
    questions_js = json.dumps(questions).replace("<", r"\u003c")
    form = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    display(
        {
            "text/html": form.replace("QUESTIONS_FROM_PYTHON", questions_js),
            "text/plain": "Open this notebook in a browser, and run this cell.",
        },
        raw=True,
    )
