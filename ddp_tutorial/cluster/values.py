"""Parsers for the values of settings. A ValueError says what kind of value is expected."""

import math
import re
from typing import NamedTuple

MEBIBYTES = {"m": 1, "g": 1024, "t": 1024**2}
SECONDS = {"": 60, "m": 60, "min": 60, "h": 3600, "d": 86400}  # A bare number is minutes.
# Variables that the launchers or the generated batch script set.
RESERVED = re.compile(
    r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|PET_\w+|JOB_COMPLETION_INDEX"
    r"|head_node|rendezvous_port|warned|job_step|exit_code|first_nodes|find_route|check_gpus"
)
DNS_NAME = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"
LABEL_PART = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"


def matching(pattern: str, expected: str, text: str) -> str:
    if not re.fullmatch(pattern, text, re.ASCII):
        raise ValueError(expected)
    return text


def count(text: str, minimum: int = 1, maximum: int = 65535) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text) or not minimum <= int(text) <= maximum:
        raise ValueError(f"a whole number from {minimum} to {maximum}")
    return int(text)


def cores(text: str) -> float:
    matching(r"\d{1,9}m|\d{1,6}|\d{0,6}\.\d+", "a number of cores, such as 8, 0.5 or 500m", text)
    number = int(text[:-1]) / 1000 if text.endswith("m") else float(text)
    if number < 0.001:
        raise ValueError("a positive number of cores")
    return number


def mebibytes(text: str) -> int:
    """Read both 16G and 16Gi as 16 GiB, as Slurm does. To Kubernetes, 16G would be 7% less."""
    match = re.fullmatch(r"([0-9]{1,9}|[0-9]{0,9}\.[0-9]+) ?([mgt])i?b?", text.lower())
    if not match or float(match[1]) == 0:
        raise ValueError("an amount with a unit, such as 512M, 16G or 16Gi")
    return math.ceil(float(match[1]) * MEBIBYTES[match[2]])


def seconds(text: str) -> int:
    with_unit = re.fullmatch(r"([0-9]+) ?(m|min|h|d|)", text.lower())
    on_clock = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+)(?::([0-5]?[0-9]))?(?::([0-5]?[0-9]))?", text)
    if with_unit:
        number, unit = with_unit.groups()
        total = int(number) * SECONDS[unit]
    elif re.fullmatch(r"[0-9]+:[0-5]?[0-9]", text):
        raise ValueError(f"{text}:00 for hours and minutes, or 0:{text} for minutes and seconds")
    elif on_clock:
        days, hours, minutes, rest = map(int, on_clock.groups(default="0"))
        total = days * 86400 + hours * 3600 + minutes * 60 + rest
    else:
        total = 0
    if total == 0:
        raise ValueError("a time such as 1:30:00, 2-00:00:00, 90m or 2h")
    return total


def yes_or_no(text: str) -> bool:
    matching(r"(?i)true|yes|on|false|no|off", "true or false", text)
    return text.lower() in ("true", "yes", "on")


class Volume(NamedTuple):
    claim: str
    folder: str


def volume(text: str) -> Volume:
    expected = "a claim's name, or NAME:/folder outside /files and /dev"
    matching(rf"{DNS_NAME}(:(?!/(files|dev)(/|$))(/[-\w.]+)+)?", expected, text)
    claim, _, folder = text.partition(":")
    return Volume(claim, folder or "/data")


def variables(pairs: dict[str, str]) -> dict[str, str]:
    for number, name in enumerate(pairs, start=1):
        # A name that is not valid may hold the value, as in {TOKEN=abc}, so it is not shown.
        matching(r"[A-Za-z_]\w*", f"names of letters, digits and _, unlike entry {number}", name)
        if RESERVED.fullmatch(name):
            raise ValueError(f"a name other than {name}, because the job sets that itself")
    return pairs


def label_key(text: str) -> str:
    return matching(rf"({DNS_NAME}/)?{LABEL_PART}", f"Kubernetes keys, not {text!r}", text)


def labels(pairs: dict[str, str]) -> dict[str, str]:
    for key, value in pairs.items():
        label_key(key)
        matching(f"({LABEL_PART})?", "values of up to 63 letters, digits, -, _ and .", value)
    return pairs


def user_labels(pairs: dict[str, str]) -> dict[str, str]:
    if "ddp-job" in pairs:
        raise ValueError("a key other than ddp-job. To set that label, use --name")
    return labels(pairs)


def object_names(names: list[str]) -> list[str]:
    return [matching(DNS_NAME, "names of lower-case letters, digits, - and .", n) for n in names]


class SecretKey(NamedTuple):
    secret: str
    key: str


def secret_keys(pairs: dict[str, str]) -> dict[str, SecretKey]:
    keys = {}
    for name, text in variables(pairs).items():
        expected = f"{name}=SECRET:KEY, which names a Secret and a key in it, not the value itself"
        keys[name] = SecretKey(*matching(rf"{DNS_NAME}:[-\w.]+", expected, text).split(":"))
    return keys


def resources(pairs: dict[str, str]) -> dict[str, str]:
    dedicated_flags = {"cpu": "--cpu", "memory": "--memory", "nvidia.com/gpu": "--gpus-per-node"}
    for name, amount in pairs.items():
        if label_key(name) in dedicated_flags:
            raise ValueError(f"{dedicated_flags[name]} in place of the resource {name}")
        matching(r"\d+(\.\d+)?([mkMGT]|[KMGT]i)?", "amounts such as 1 or 20Gi", amount)
    return pairs


def module_name(text: str) -> str:
    if text.endswith(".py") or not all(part.isidentifier() for part in text.split(".")):
        raise ValueError("a name such as project.train, with no / and no .py")
    return text
