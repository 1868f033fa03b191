"""Pages for the course's files other than notebooks: the manual, templates, scripts, job files."""

import difflib
from pathlib import PurePosixPath

from ddp_tutorial.course.book.contents import LANGUAGES, Contents, page_name
from ddp_tutorial.course.book.job_files import (
    SCRIPT_IN_COURSE,
    SINGLE_PROCESS,
    VOLUME,
    JobFile,
    beside_its_script,
)
from ddp_tutorial.course.book.markup import (
    buttons,
    details_block,
    download_link,
    escape_markdown,
    fenced,
)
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
OWN_IMAGE = "The stock image lacks it, so write the manifests again with your own `--image`."
OTHER_NEEDS = {
    "train_streaming.py": f"The job needs the package `webdataset`. {OWN_IMAGE}",
    "finetune_lm.py": (
        "The job reads your `chats.jsonl` from its working directory, and needs the package "
        f"`transformers`. {OWN_IMAGE}"
    ),
}


def file_page(page: str, contents: Contents, jobs: list[JobFile]) -> str:
    rel_path = contents.sources[page]
    text = contents.read(rel_path)
    if page == "scripts-README":
        return contents.relink_for_sphinx(text, page) + list_of_downloads(contents)
    if rel_path.suffix == ".md":
        return contents.relink_for_sphinx(text, page)
    downloads = [rel_path]
    sentences = [f"In the course, this file is `{rel_path}`."]
    if rel_path.suffix == ".sbatch":
        scripts = {PurePosixPath(found[0]) for found in SCRIPT_IN_COURSE.finditer(text)}
        downloads += sorted(scripts & contents.files.keys())
        sentences.append("This copy runs its script from the folder in which you submit it.")
        if any(script.parent.name == "scripts" for script in scripts):
            sentences.append("That script imports `ddp_tutorial`: see [Set-up](docs-setup.md).")
        text = beside_its_script(text)
    blocks = [
        f"# {escape_markdown(rel_path.name)}",
        buttons(*(download_link(path, f"Download {path.name}") for path in downloads)),
    ]
    listing = fenced(text, LANGUAGES[rel_path.suffix])
    if rel_path.parent.name == "templates":
        blocks += [about_template(rel_path, contents), *job_files_section(rel_path, jobs)]
        blocks += ["## The whole file", listing, *template_diff(rel_path, contents)]
    else:
        overview = "[Which script to take](scripts-README.md) lists the scripts and job files."
        blocks += [" ".join([*sentences, overview]), listing]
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


def job_files_section(template: PurePosixPath, jobs: list[JobFile]) -> list[str]:
    if not jobs:
        return []
    slurm, *manifests = jobs
    size = "one GPU" if template.name == SINGLE_PROCESS else "two nodes with two GPUs each"
    introduction = f"Each of these asks for {size}."
    if template.name in OTHER_NEEDS:
        introduction += f" {OTHER_NEEDS[template.name]}"
    commands = fenced("\n".join(job.command for job in jobs), "bash")
    return [
        "## Job files",
        introduction,
        buttons(*(download_link(job.rel_path, job.scheduler) for job in jobs)),
        f"- **Slurm.** Put `{slurm.rel_path.name}` beside the script, in a folder that the nodes "
        f"share. Activate an environment that has torch, and run `sbatch {slurm.rel_path.name}`.\n"
        f"- **Kubernetes and Kubeflow.** Create a ReadWriteMany PersistentVolumeClaim named "
        f"`{VOLUME}`, which keeps what the job saves, and run "
        f"`kubectl apply -f {manifests[0].rel_path.name}`, or the same with a Kubeflow file. "
        "A manifest holds a copy of the script, so **write it again after you edit the script.**",
        details_block(
            "Write them again, for your script or another size",
            f"{commands}\n\n[Clusters](docs-clusters.md) explains the flags.",
            "job-commands",
        ),
    ]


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
    blocks = ["", "## Downloads", "Put a Slurm job file in the same folder as its script."]
    for folder, heading in KINDS_OF_SCRIPT.items():
        inside = [rel_path for rel_path in contents.files if str(rel_path.parent) == folder]
        links = [
            download_link(rel_path, rel_path.name)
            for rel_path in inside
            if rel_path.suffix in LANGUAGES
        ]
        blocks += [f"### {heading}", buttons(*links)]
    return "\n\n".join(blocks) + "\n"
