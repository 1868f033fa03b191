"""Options that the user passes through to sbatch, srun or torchrun."""

import re
from typing import NamedTuple

OPTION_PATTERN = re.compile(
    r"(?P<name>--[A-Za-z][-\w]*|-[A-Za-z])(?P<separator>=| +|)(?P<value>.*)"
)


class Option(NamedTuple):
    name: str
    value: str | None = None
    separator: str = "="  # "=" in --qos=high, " " in -q high, and "" in -N2.

    @property
    def words(self) -> list[str]:
        if self.value is None:
            return [self.name]
        if self.separator == " ":
            return [self.name, self.value]
        return [self.name + self.separator + self.value]

    def is_one_of(self, *names: str) -> bool:
        return self.name.replace("_", "-") in names


def read_option(text: str) -> Option:
    """Parse one option as cluster guides print it: --qos=high, -q high or --constraint="a|b"."""
    match = OPTION_PATTERN.fullmatch(text.strip().removeprefix("#SBATCH").strip())
    if not match or not match[0].isprintable():
        raise ValueError("options that start with -, such as --name=value, each on one line")
    name, separator, value = match["name"], match["separator"][:1], match["value"]
    if not separator and not value:
        return Option(name)
    if quoted := re.fullmatch(r"'([^']*)'|\"([^\"]*)\"", value):
        value = quoted[0][1:-1]
    elif re.search(r" --?[A-Za-z]", match["separator"] + value):
        raise ValueError("one option in each entry, or put the value in quotes of its own")
    return Option(name, value, separator)


def read_options(texts: list[str]) -> list[Option]:
    return [read_option(text) for text in texts if text.strip()]


def option_words(options: list[Option]) -> list[str]:
    return [word for option in options for word in option.words]
