"""The settings of a job, and reading them from flags and from a YAML file."""

import difflib
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ddp_tutorial.cluster import values
from ddp_tutorial.cluster.messages import shown
from ddp_tutorial.cluster.options import read_options
from ddp_tutorial.errors import UsageError

JOB_FORMAT = 1
MAX_CONFIG_BYTES = 64 * 1024
INVALID_CHARACTER = re.compile(r"[\0\ud800-\udfff]")  # NUL, or a byte that was not UTF-8.

SLURM = ("slurm",)
KUBERNETES = ("k8s-pods", "k8s-job", "pytorchjob", "trainjob")
ALL_FORMS = SLURM + KUBERNETES
# Flags extend these lists from the config file. They replace the other lists.
EXTENDED_BY_FLAGS = ("sbatch", "srun", "torchrun", "file", "image_pull_secret")
SENSITIVE = ("env", "secret_env")  # Errors never show the values of these settings.


class Setting(NamedTuple):
    parse: Callable[[Any], Any]
    help: str
    kind: type = str
    forms: tuple[str, ...] = ALL_FORMS  # The forms on which the setting has an effect.


def text_matching(expected: str, pattern: str = r"\w[-\w.]*") -> Callable[[str], str]:
    return partial(values.matching, pattern, expected)


def all_forms_except(*forms: str) -> tuple[str, ...]:
    return tuple(form for form in ALL_FORMS if form not in forms)


def for_slurm(parse: Callable[[Any], Any], text: str, kind: type = str) -> Setting:
    return Setting(parse, f"Slurm: {text}", kind, SLURM)


def for_kubernetes(parse: Callable[[Any], Any], text: str, kind: type = str) -> Setting:
    return Setting(parse, f"Kubernetes: {text}", kind, KUBERNETES)


SETTINGS = {
    "module": Setting(values.module_name, "run this module, in place of a SCRIPT"),
    "in_image": Setting(values.yes_or_no, "the script is in the image, not on this machine"),
    "name": Setting(text_matching("a name of letters, digits and -"), "the job's name"),
    "nodes": Setting(values.count, "number of nodes, or pods"),
    "procs_per_node": Setting(values.count, "ranks per node; by default one per GPU"),
    "gpus_per_node": Setting(partial(values.count, minimum=0), "GPUs per node"),
    "cpu": Setting(values.cores, "CPU cores per node; by default 4 per GPU"),
    "memory": Setting(values.mebibytes, "memory per node, such as 16G"),
    "port": Setting(
        partial(values.count, minimum=1024),
        "the rendezvous port",
        forms=all_forms_except("trainjob"),
    ),
    "env": Setting(values.variables, "an environment variable for the script", dict),
    "restarts": Setting(
        partial(values.count, minimum=0),
        "how many times the job may be restarted",
        forms=all_forms_except("k8s-pods", "trainjob"),
    ),
    "torchrun": Setting(
        read_options,
        "an option, as --torchrun=--max-restarts=3",
        list,
        all_forms_except("k8s-pods"),
    ),
    "partition": for_slurm(text_matching("names of partitions", r"\w[-\w.,]*"), "partition"),
    "account": for_slurm(text_matching("an account's name", r"\w[-\w.@:]*"), "account"),
    "time": for_slurm(values.seconds, "time limit, such as 1:30:00"),
    "gpu_type": for_slurm(
        text_matching("a type such as a100, with no count"), "a type such as a100"
    ),
    "sbatch": for_slurm(read_options, "an option, as --sbatch=--qos=high", list),
    "srun": for_slurm(read_options, "an option, as --srun=--label", list),
    "container": for_slurm(
        text_matching("a path such as train.sif", r"[^-\s].*"), "an Apptainer image"
    ),
    "setup": for_slurm(list, "a shell command to run first", list),
    "requeue": for_slurm(values.yes_or_no, "whether the script saves on SIGUSR1 and resumes"),
    "image": for_kubernetes(
        text_matching("an image such as team/train:1.0", r"\w[-\w./:@]*"), "image"
    ),
    "image_pull_secret": for_kubernetes(values.object_names, "a registry's Secret", list),
    "namespace": for_kubernetes(
        text_matching(
            "up to 63 lower-case letters, digits and -", r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
        ),
        "namespace",
    ),
    "label": for_kubernetes(values.user_labels, "a label for every object and pod", dict),
    "secret_env": for_kubernetes(values.secret_keys, "a variable, as NAME=SECRET:KEY", dict),
    "resource": for_kubernetes(values.resources, "an extra resource per pod, as rdma/ib=1", dict),
    "file": for_kubernetes(list, "a file or folder to send with the script", list),
    "volume": for_kubernetes(values.volume, "a PersistentVolumeClaim, as NAME or NAME:/folder"),
    "no_volume": for_kubernetes(values.yes_or_no, "accept that saved files are lost with the pods"),
    "fs_group": for_kubernetes(
        partial(values.count, minimum=0, maximum=2**31 - 1),
        "the ID of the group that owns the volume",
    ),
    "node_selector": for_kubernetes(values.labels, "a label that the nodes must have", dict),
    "tolerations": for_kubernetes(
        lambda keys: [values.label_key(key) for key in keys], "the key of a taint to tolerate", list
    ),
    "runtime": Setting(
        text_matching("NAME, or TrainingRuntime/NAME", rf"(TrainingRuntime/)?{values.DNS_NAME}"),
        "TrainJob: the runtime's name",
        forms=("trainjob",),
    ),
}


def flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def read_settings(flags: dict[str, Any], file: Path | None) -> dict[str, Any]:
    """Merge the config file and the flags. Flags take precedence; maps merge key by key."""
    described = read_description(file) if file else {}
    raw = {key: normalize(key, value) for key, value in described.items()}
    for key, entries in flags.items():
        value = normalize(key, entries)
        from_file = raw.get(key)
        if isinstance(value, dict) and isinstance(from_file, dict):
            value = from_file | value
        elif key in EXTENDED_BY_FLAGS and isinstance(from_file, list):
            value = from_file + value
        raw[key] = value
    return {key: parse_setting(key, value) for key, value in raw.items()}


def normalize(key: str, value: Any) -> Any:
    """Accept a list written as lines of text, and a map written as a list of NAME=VALUE."""
    kind = SETTINGS[key].kind
    if kind is list and isinstance(value, str):
        return value.splitlines()
    if kind is dict and isinstance(value, list):
        if not all(isinstance(entry, str) and "=" in entry for entry in value):
            raise UsageError(f"{key} has an entry with no =. Write NAME=VALUE.")
        return dict(entry.split("=", 1) for entry in value)
    return value


def parse_setting(key: str, value: Any) -> Any:
    setting = SETTINGS[key]
    if isinstance(value, dict):
        texts = list(value.values())
    elif setting.kind is list:
        texts = value
    else:
        texts = [value]
    try:
        if not isinstance(value, setting.kind) or not all(isinstance(t, str) for t in texts):
            kinds: dict[type, str] = {str: "one value", list: "a list", dict: "NAME: value lines"}
            raise ValueError(kinds[setting.kind])
        if any(map(INVALID_CHARACTER.search, texts)):
            raise ValueError("text in UTF-8, with no zero byte")
        return setting.parse(value.strip() if isinstance(value, str) else value)
    except ValueError as expected:
        given = "not valid" if key in SENSITIVE else shown(value, "not valid")
        raise UsageError(f"{key} is {given}. Give {expected}.") from None


class TextLoader(yaml.BaseLoader):
    """Reads every scalar as a string, so 1:30:00, no and 1e3 keep their spelling."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(
                    problem="a key is set twice", problem_mark=key.start_mark
                )
        return super().construct_mapping(node, deep)


def syntax_problem(error: yaml.MarkedYAMLError) -> str:
    """Say what is wrong and where. PyYAML's own message quotes the file, which may hold secrets."""
    marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
    lines = " to ".join(dict.fromkeys(str(mark.line + 1) for mark in marks))
    # Keep quoted punctuation and token names such as '<block end>', but no alias, tag or letter.
    problem = re.sub(
        r" ('[^']*'|\"[^\"]*\")",
        lambda quoted: quoted[0] if re.fullmatch(r".(\W|\\t|<[a-z ]+>).", quoted[1]) else " ...",
        error.problem or "",
    )
    return f"line {lines}: {problem}"


def read_description(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise UsageError(
                f"{path} is over {MAX_CONFIG_BYTES // 1024} KiB. Is it the right file?"
            )
        contents = yaml.load(data, TextLoader)
    except yaml.MarkedYAMLError as error:
        raise UsageError(f"Cannot read {path} ({syntax_problem(error)}). Correct it.") from None
    except (OSError, yaml.YAMLError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise UsageError(
            f"Cannot read {path} ({reason}). Correct it, and save it as UTF-8."
        ) from None
    if not isinstance(contents, dict):
        raise UsageError(f"{path} is not a job description. Write lines such as `nodes: 2`.")
    if contents.get("format", "1") != str(JOB_FORMAT):
        raise UsageError(f"{path} is not in format {JOB_FORMAT}. Upgrade ddp-tutorial.")
    raw = {}
    for name, value in contents.items():
        key = name.replace("-", "_")
        if key == "format":
            continue
        if key not in SETTINGS:
            nearest = difflib.get_close_matches(key.lower(), SETTINGS, n=1, cutoff=0)[0]
            which = shown(name, f"number {list(contents).index(name) + 1}")
            raise UsageError(f"{path} has the unknown key {which}. Did you mean {nearest}?")
        if key in raw:
            raise UsageError(f"{path} sets {key} twice. Remove one.")
        if value not in ("", "~", "null"):
            raw[key] = value
    return raw
