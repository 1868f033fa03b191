"""Reading a job description, and writing any text safely into a job file."""

import random
import runpy
import shutil
from pathlib import Path

import pytest
import yaml

from ddp_tutorial.cluster.commented_yaml import yaml_lines
from ddp_tutorial.cluster.rehearsal import objects_in
from ddp_tutorial.cluster.slurm import quote
from support import ROOT, SCRIPTS, require
from support.jobs import SITE_SETTINGS, TRICKY_ARGS, echo_job, render, shell

SCRIPT = SCRIPTS / "kubernetes/all_reduce.py"


def from_file(contents, *flags, form="slurm"):
    Path("job.yaml").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return render(form, "--config", "job.yaml", *flags, SCRIPT)


@pytest.mark.parametrize(
    "encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_config_files_in_common_encodings_keep_their_values(encoding, newline):
    text = (
        "nodes: 02 # é\ntime: 1:30:00\nmemory: 16G\naccount:\nenv:\n  A: no\n  B: 1e3\n  C: 010\n"
    )
    job = from_file((text + "setup: |\n  one\n  two\n").replace("\n", newline).encode(encoding))
    for part in ("--nodes=2\n", "--time=1:30:00\n", "--mem=16G\n", "\none\ntwo\n"):
        assert part in job
    assert "A=no\nexport B=1e3\nexport C=010\n" in job and "\r" not in job and "account" not in job


@pytest.mark.parametrize(
    "setting, directive",
    [
        *((f"memory: {text}", "--mem=16G") for text in ("16Gi", "16 GB", "16gib", "16384M")),
        ("memory: 1.5G", "--mem=1536M"),
        *((f"time: {text}", "--time=1:30:00") for text in ("90", "90m", "0-1:30", "01:30:00")),
        ("time: 2-12", "--time=60:00:00"),
        ("cpu: 2500m", "--cpus-per-task=3"),
        ("gpus-per-node: 4", "--nproc-per-node=4"),
    ],
)
def test_units_and_alternative_spellings(setting, directive):
    assert directive in from_file(setting).split()


def test_flags_override_the_config_file():
    job = from_file("nodes: 2\nenv: {A: a, B: b}", "--nodes", 3, "--env", "B=c=d")
    assert "--nodes=3" in job and "A=a\nexport B=c=d" in job


def test_a_format_1_description_still_loads():
    job = from_file((ROOT / "tests/formats/v1/job.yaml").read_text(), form="k8s-job")
    pod = objects_in(job, "Job")[0]["spec"]["template"]["spec"]
    limits = pod["containers"][0]["resources"]["limits"]
    assert limits == {"cpu": "8", "memory": "16Gi", "nvidia.com/gpu": "2"}
    assert pod["nodeSelector"] == {"pool": "no"} and pod["containers"][0]["workingDir"] == "/mnt"


@pytest.mark.parametrize(
    "contents, message",
    [
        ("gpu_per_node: 2", "Did you mean gpus_per_node?"),
        ("nodes: 0", "nodes is '0'"),
        ("nodes: [1]", "Give one value"),
        ("nodes: 1\nnodes: 2", "set twice"),
        ("gpus_per_node: 2\nprocs_per_node: 4", "4 ranks on each node but 2 GPUs"),
        ("name: My_Job", "would reject the name"),
        ("name: 1job", "would reject the name"),
        (f"name: {'a' * 46}", "would reject the name"),
        ("memory: 16", "with a unit"),
        ("time: soon", "a time such as"),
        ("time: 1:30", "1:30:00 for hours and minutes"),
        ('partition: "a\\nb"', "partition is"),
        ("env: {A B: 1}", "names of letters"),
        ("env: {PET_NNODES: 1}", "sets that itself"),
        ("env: !!python/object/apply:os.mkdir [pwned]", "env has an entry with no ="),
        ("volume: v:/files", "outside /files"),
        ("format: 2", "Upgrade"),
        ("- a", "not a job description"),
        ("", "not a job description"),
        ("a: [", "Cannot read job.yaml"),
        ("[" * 600, "Cannot read job.yaml"),
        ("#" * 70_000, "over 64 KiB"),
    ],
    ids=lambda text: text[:30],
)
def test_an_invalid_description_gives_a_one_line_error_and_no_output(cli, contents, message):
    Path("job.yaml").write_text(contents)
    code, out, errors = cli("job", "k8s-job", "--config", "job.yaml", SCRIPT)
    assert (code, out, errors.count("\n")) == (2, "", 1) and message in errors
    assert not Path("pwned").exists()


@pytest.mark.parametrize(
    "contents, message",
    [
        ('env:\n  T: "hunter2\n', "line 2 to 3: found unexpected end of stream"),
        ("env:\n  T: hunter2: x", "line 2: mapping values are not allowed"),
        ("env: {T: hunter2", "expected ',' or '}'"),
        ("env:\n  T: *hunter2", "line 2: found undefined alias"),
        ("env:\n  T: !hunter2!x y", "line 2: found undefined tag handle"),
        ("env:\n  T: hunter2\0", "special characters"),
        ("env: {T=hunter2, T=hunter2}", "line 1: a key is set twice"),
        ("env: {A: a, T=hunter2}", "unlike entry 2"),
        ("env: hunter2", "NAME: value lines"),
        ("env: {T: [hunter2]}", "NAME: value lines"),
        ("secret_env: {T:hunter2}", "unlike entry 1"),
        ("nodes: 2\nT=hunter2:", "unknown key number 2"),
        ("name: a\n  T=hunter2", "name is not valid"),
        ("setup:\n- export T: hunter2", "Give a list"),
        ("image: https://me:hunter2@host/a b", "image is not valid"),
    ],
)
def test_an_error_in_a_description_says_where_but_shows_no_secret(cli, contents, message):
    Path("job.yaml").write_text(contents)
    code, _, errors = cli("job", "k8s-job", "--config", "job.yaml", SCRIPT)
    assert code == 2 and message in errors and "hunter2" not in errors


@pytest.mark.parametrize(
    "words, message",
    [
        ("a.py --env A=1 T=hunter2", "1 more than expected"),
        ("a.py --env T hunter2", "1 more than expected"),
        ("--env A=1 T=hunter2", "its own --env"),
        ("--env T= hunter2 -m a", "Both"),
        ("a.py --token=hunter2 --key hunter2 -phunter2", "arguments: --token --key -p."),
        ("a.py -- --token hunter2\udcff", "argument 2"),
    ],
)
def test_an_error_in_the_command_line_shows_no_secret(cli, words, message):
    code, _, errors = cli("job", "slurm", *words.split())
    assert code == 2 and message in errors and "hunter2" not in errors


def test_a_missing_or_oversized_script_is_rejected(cli):
    assert "Cannot read the script big.py" in cli("job", "slurm", "big.py")[2]
    Path("big.py").write_text("#\n" * 100_000)  # 195 KiB, but 293 as JSON.
    code, out, errors = cli("job", "pytorchjob", "big.py")
    assert (code, out) == (2, "") and "too large for `kubectl apply`" in errors


def test_the_config_map_holds_the_script_unchanged():
    def files(script):
        return objects_in(render("k8s-job", "--no-volume", script), "ConfigMap")[0]["data"]

    Path("mine.py").write_text("  \n\tx = '$(A) $$'\n---\n\n")
    assert files("mine.py") == {"mine.py": Path("mine.py").read_text()}
    for script in (SCRIPTS / "05_multi_node.py", SCRIPTS / "templates/train_lm.py"):
        assert files(script) == {script.name: script.read_text()}


def test_any_text_survives_yaml_and_the_shell():
    rng = random.Random(0)
    fragments = [*TRICKY_ARGS, *"\n\n\n  \t'\"\\!\x1b\x85\ufeff"]
    texts = ["".join(rng.choices(fragments, k=rng.randint(1, 4))) for _ in range(1500)]
    data = {"list": texts, "map": {f"k{n}": text for n, text in enumerate(texts)}}
    assert yaml.safe_load("\n".join(yaml_lines(data)) + "\n") == data
    shell("bash", input=f"printf '%s\\0' {' '.join(map(quote, texts))} > words")
    assert Path("words").read_bytes().decode().split("\0")[:-1] == texts


def test_only_scripts_that_resume_are_requeued():
    for script in SCRIPTS.glob("0*.py"):
        assert ("requeue" in render("slurm", script)) == (script.name >= "06")
    for name, resumes in {"single": False, "ddp": False, "resumable": True}.items():
        assert ("requeue" in render("slurm", SCRIPTS / f"templates/train_{name}.py")) == resumes


def test_the_example_job_files_are_up_to_date(monkeypatch):
    monkeypatch.chdir(ROOT)
    examples = runpy.run_path("tools/write_examples.py")["examples"]()
    assert {path: path.read_text() for path in examples} == examples


def test_job_files_pass_shellcheck():
    require(shutil.which("shellcheck"), "shellcheck")
    flags = ("--requeue", "yes", "--nodes", 2, "--gpus-per-node", 1, "--config", SITE_SETTINGS)
    Path("awkward.sbatch").write_text(echo_job("slurm", *flags))
    assert shell("shellcheck", "awkward.sbatch", *SCRIPTS.glob("slurm/*")) == ""
