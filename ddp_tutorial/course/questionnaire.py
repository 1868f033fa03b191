"""Show the questionnaire. It runs in the browser, so a page or a slide needs no kernel."""

import json
from pathlib import Path

import yaml
from IPython.display import display

from ddp_tutorial.course.lessons import packaged_course

QUESTIONS = packaged_course() / "notebooks" / "workshop" / "questions.yaml"


def show_questionnaire(path: str | Path = QUESTIONS) -> None:
    """Ask the questions of a YAML file, one at a time, and score them."""
    questions = yaml.safe_load(Path(path).read_text(encoding="utf-8"))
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
