"""Pages for the course's files other than notebooks: the manual, templates, scripts, job files."""

import difflib
from pathlib import PurePosixPath

from ddp_tutorial.course.book.contents import LANGUAGES, Contents, page_name
from ddp_tutorial.course.book.markup import buttons, download_link, escape_markdown, fenced
from ddp_tutorial.course.lessons import lesson_title
from ddp_tutorial.course.templates import saved_parts

BUILDS_ON = {
    "train_ddp.py": "train_single.py",
    "train_resumable.py": "train_ddp.py",
    "train_streaming.py": "train_resumable.py",
    "train_lm.py": "train_resumable.py",
    "finetune_lm.py": "train_lm.py",
}
KINDS_OF_SCRIPT = {
    "scripts/templates": "Templates",
    "scripts": "Numbered scripts and job.yaml",
    "scripts/slurm": "Job files for Slurm",
    "scripts/kubernetes": "Job files for Kubernetes and Kubeflow",
}


def file_page(page: str, contents: Contents) -> str:
    rel_path = contents.sources[page]
    text = contents.read(rel_path)
    if page == "scripts-README":
        return contents.relink_for_sphinx(text, page) + list_of_downloads(contents)
    if rel_path.suffix == ".md":
        return contents.relink_for_sphinx(text, page)
    blocks = [
        f"# {escape_markdown(rel_path.name)}",
        buttons(download_link(rel_path, f"Download {rel_path.name}")),
    ]
    listing = fenced(text, LANGUAGES[rel_path.suffix])
    if rel_path.parent.name == "templates":
        blocks += [about_template(rel_path, contents), "## The whole file", listing]
        blocks += template_diff(rel_path, contents)
    else:
        overview = "[Which script to take](scripts-README.md) lists the scripts and job files."
        blocks += [f"In the course, this file is `{rel_path}`. {overview}", listing]
    return "\n\n".join(blocks) + "\n"


def about_template(template: PurePosixPath, contents: Contents) -> str:
    sentences = ["A template, to copy and edit."]
    for page, rel_path in contents.sources.items():
        if rel_path.suffix == ".ipynb" and page[:2].isdecimal():
            lesson = contents.files[rel_path]
            if any(part.template == template.name for part in saved_parts(lesson)):
                title = escape_markdown(lesson_title(lesson))
                sentences.append(f"[{title}](<{page}.ipynb>) builds it.")
                break
    sentences.append("[Templates](docs-templates.md) lists its flags, and says what to replace.")
    if template.name in BUILDS_ON:
        sentences.append("[The diff](#the-diff) below shows what it adds to an earlier template.")
    return " ".join(sentences)


def template_diff(template: PurePosixPath, contents: Contents) -> list[str]:
    if template.name not in BUILDS_ON:
        return []
    earlier = template.with_name(BUILDS_ON[template.name])
    old, new = contents.read(earlier).splitlines(), contents.read(template).splitlines()
    diff = difflib.unified_diff(old, new, earlier.name, template.name, n=2, lineterm="")
    return [
        "## The diff",
        f"The changes from [{earlier.name}]({page_name(earlier)}.md).",
        fenced("\n".join(diff), "diff"),
    ]


def list_of_downloads(contents: Contents) -> str:
    blocks = ["", "## Downloads"]
    for folder, heading in KINDS_OF_SCRIPT.items():
        inside = [rel_path for rel_path in contents.files if str(rel_path.parent) == folder]
        links = [
            download_link(rel_path, rel_path.name)
            for rel_path in inside
            if rel_path.suffix in LANGUAGES
        ]
        blocks += [f"### {heading}", buttons(*links)]
    return "\n\n".join(blocks) + "\n"
