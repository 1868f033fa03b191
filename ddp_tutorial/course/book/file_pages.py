"""Pages for the course's files other than notebooks: the manual, templates, scripts, job files."""

import difflib
from pathlib import PurePosixPath

from ddp_tutorial.course.book.contents import LANGUAGES, Contents, page_of
from ddp_tutorial.course.book.markup import buttons, download, fenced, literal
from ddp_tutorial.course.lessons import lesson_title
from ddp_tutorial.course.templates import saved_parts

BUILDS_ON = {
    "train_ddp.py": "train_single.py",
    "train_resumable.py": "train_ddp.py",
    "train_streaming.py": "train_resumable.py",
    "train_lm.py": "train_resumable.py",
}
KINDS_OF_SCRIPT = {
    "scripts/templates": "Templates",
    "scripts": "Ready-made scripts, and job.yaml",
    "scripts/slurm": "Job files for Slurm",
    "scripts/kubernetes": "Job files for Kubernetes and Kubeflow",
}


def file_page(page: str, contents: Contents) -> str:
    place = contents.places[page]
    text = contents.read(place)
    if page == "scripts-README":
        return contents.for_sphinx(text, page) + list_of_downloads(contents)
    if place.suffix == ".md":
        return contents.for_sphinx(text, page)
    blocks = [f"# {literal(place.name)}", buttons(download(place, f"Download {place.name}"))]
    listing = fenced(text, LANGUAGES[place.suffix])
    if place.parent.name == "templates":
        blocks += [about_template(place, contents), "## The whole file", listing]
        blocks += template_diff(place, contents)
    else:
        overview = "[Which script to take](scripts-README.md) lists the scripts and job files."
        blocks += [f"In the course, this file is `{place}`. {overview}", listing]
    return "\n\n".join(blocks) + "\n"


def about_template(template: PurePosixPath, contents: Contents) -> str:
    sentences = ["A template, to copy and edit."]
    for page, place in contents.places.items():
        if place.suffix == ".ipynb" and page[:2].isdecimal():
            lesson = contents.files[place]
            if any(part.template == template.name for part in saved_parts(lesson)):
                title = literal(lesson_title(lesson))
                sentences.append(f"[{title}](<{page}.ipynb>) builds it, and explains every line.")
                break
    sentences.append("[Templates](docs-templates.md) has its flags, and says what to replace.")
    if template.name in BUILDS_ON:
        sentences.append("Below the file is [its diff](#the-diff).")
    return " ".join(sentences)


def template_diff(template: PurePosixPath, contents: Contents) -> list[str]:
    if template.name not in BUILDS_ON:
        return []
    earlier = template.with_name(BUILDS_ON[template.name])
    old, new = contents.read(earlier).splitlines(), contents.read(template).splitlines()
    diff = difflib.unified_diff(old, new, earlier.name, template.name, n=2, lineterm="")
    return [
        "## The diff",
        f"What changes from [{earlier.name}]({page_of(earlier)}.md).",
        fenced("\n".join(diff), "diff"),
    ]


def list_of_downloads(contents: Contents) -> str:
    blocks = ["", "## Downloads"]
    for folder, heading in KINDS_OF_SCRIPT.items():
        inside = [place for place in contents.files if str(place.parent) == folder]
        links = [download(place, place.name) for place in inside if place.suffix in LANGUAGES]
        blocks += [f"### {heading}", buttons(*links)]
    return "\n\n".join(blocks) + "\n"
