"""The command line of `ddp-tutorial job`."""

import argparse
import re
from pathlib import Path
from typing import Any

from ddp_tutorial.cluster.description import describe
from ddp_tutorial.cluster.kubeflow import pytorchjob, trainjob
from ddp_tutorial.cluster.kubernetes import k8s_job, k8s_pods
from ddp_tutorial.cluster.messages import warn
from ddp_tutorial.cluster.settings import SETTINGS, flag, read_settings
from ddp_tutorial.cluster.slurm import slurm
from ddp_tutorial.errors import UsageError

FORMS = {
    "slurm": slurm,
    "k8s-pods": k8s_pods,
    "k8s-job": k8s_job,
    "pytorchjob": pytorchjob,
    "trainjob": trainjob,
}
PASS_THROUGH_FLAGS = ("--sbatch", "--srun", "--torchrun", "--resume-args")
SIMILAR_FLAG = {"image": "--container", "container": "--image", "gpu_type": "--node-selector"}


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FORM [--config FILE] [flags] (SCRIPT | -m MODULE) [-- ARGS]"
    parser.add_argument("form", choices=FORMS)
    parser.add_argument("script", metavar="SCRIPT", type=Path, nargs="?")
    parser.add_argument("--config", metavar="FILE", type=Path, help="the same settings, as YAML")
    for key, setting in SETTINGS.items():
        names = ["-m"] if key == "module" else []
        names += dict.fromkeys([flag(key), f"--{key}"])
        options: dict[str, Any] = {"metavar": "VALUE", "help": setting.help}
        if key in ("in_image", "no_volume"):
            options = {"action": "store_const", "const": "yes", "help": setting.help}
        elif setting.kind is not str:
            options["action"] = "append"
            options["metavar"] = "NAME=VALUE" if setting.kind is dict else "VALUE"
            options["help"] += "; may be repeated"
        parser.add_argument(*names, **options)


def parse_with_script_args(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Parse the words before `--`, and keep those after it as `script_args`."""
    # The script's arguments bypass argparse, which would drop a second -- from them.
    end = words.index("--") if "--" in words else len(words)
    own_words: list[str] = []
    for word in words[:end]:
        if own_words and own_words[-1] in PASS_THROUGH_FLAGS:
            # Join them, or argparse would read the --qos of `--sbatch --qos` as a flag of ours.
            own_words[-1] += f"={word}"
        else:
            own_words.append(word)
    namespace = argparse.Namespace(script_args=words[end + 1 :])
    args, unknown = parser.parse_known_args(own_words, namespace)
    if args.script is None and unknown and not unknown[0].startswith("-"):
        # Older versions of argparse do not match an optional positional that follows a flag.
        args.script = Path(unknown.pop(0))
    if unknown:
        # Name only the flags, because any value could be a secret.
        names = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        names += [word[:2] for word in unknown if re.match(r"-[A-Za-z]", word)]
        which = " ".join(names) or f"{len(unknown)} more than expected"
        parser.error(f"unrecognized arguments: {which}. Put script arguments after --.")
    return args


def job_file(args: argparse.Namespace) -> str:
    """Return the text of the job file that the parsed command line asks for."""
    flags = {key: getattr(args, key) for key in SETTINGS if getattr(args, key) is not None}
    if args.script and re.match(r"\w+=", str(args.script)) and not args.script.exists():
        raise UsageError("SCRIPT has the form NAME=VALUE. Give each variable its own --env.")
    if args.script and args.module:
        raise UsageError("Both a SCRIPT and -m were given. Put arguments after --.")
    if args.volume and args.no_volume:
        raise UsageError("Both --volume and --no-volume were given. Remove one.")
    settings = read_settings(flags, args.config)
    if args.no_volume:  # A flag overrides the config file.
        settings.pop("volume", None)
    # A config file may serve several schedulers, so warn only about unused flags, not keys.
    ignored = [key for key in flags if args.form not in SETTINGS[key].forms]
    in_effect = {key: value for key, value in settings.items() if args.form in SETTINGS[key].forms}
    job = describe(str(args.script) if args.script else None, args.script_args, in_effect)
    text = FORMS[args.form](job)
    for key in ignored:
        advice = f" Did you mean {SIMILAR_FLAG[key]}?" if key in SIMILAR_FLAG else ""
        warn(f"{flag(key)} has no effect on the form {args.form}.{advice}")
    if args.form == "slurm" and "restarts" in flags and not job.is_requeued:
        warn("--restarts has no effect on a job that is not requeued. See --requeue.")
    return text
