"""The settings that ranks inherit from the caller, and the output and reports that come back."""

import logging
import multiprocessing
import os
import pdb
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from tqdm import tqdm

from ddp_tutorial import HangError, RankError, UsageError, launch, process_group
from ddp_tutorial.launching.shell import run
from ddp_tutorial.launching.torch_settings import apply_torch_settings, read_torch_settings
from support import linux, require

TF32_CHANGES = {
    "torch.set_float32_matmul_precision({})": ["highest", "high", "medium"],
    "torch.backends.cuda.matmul.allow_tf32 = {}": [True, False],
    "torch.backends.cudnn.allow_tf32 = {}": [True, False],
    "torch.backends.fp32_precision = {}": ["none", "ieee", "tf32"],
    "torch.backends.cudnn.fp32_precision = {}": ["none", "ieee", "tf32"],
    "torch.backends.cudnn.conv.fp32_precision = {}": ["none", "ieee", "tf32"],
    "torch.backends.cuda.matmul.fp32_precision = {}": ["none", "ieee", "tf32"],
    "torch.backends.mkldnn.matmul.fp32_precision = {}": ["none", "ieee", "bf16"],
}
OTHER_SETTINGS = """
torch.set_default_dtype(torch.float64)
torch.use_deterministic_algorithms(True, warn_only=True)
torch.autograd.set_detect_anomaly(True, check_nan=False)
torch.set_printoptions(precision=9, sci_mode=True)
torch.backends.cudnn.benchmark = True
torch.backends.cudnn.deterministic = True
torch.backends.mkldnn.enabled = False
torch.backends.cuda.enable_flash_sdp(False)
torch.set_default_device("meta")
"""
SETTING_EXPRESSIONS = [
    "torch.get_float32_matmul_precision()",
    *(choice.removesuffix(" = {}") for choice in list(TF32_CHANGES)[1:]),
    "torch.backends.cudnn.rnn.fp32_precision",
    "torch.ones(1).dtype, torch.ones(1).device, str(torch.ones(1, device='cpu') / 3)",
    "torch.get_deterministic_debug_mode()",
    "torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()",
    "torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic",
    "torch.backends.mkldnn.enabled, torch.backends.cuda.flash_sdp_enabled()",
]


def current_settings():
    values = {}
    for expression in SETTING_EXPRESSIONS:
        try:
            values[expression] = eval(expression, {"torch": torch})
        except RuntimeError as error:  # Mixing the two TF32 APIs makes the older one unreadable.
            assert "legacy" in str(error)
    return values


@pytest.mark.slow
@linux
def test_torchs_settings_are_reproduced_however_the_tf32_apis_are_mixed():
    def change_settings_and_record_them():
        rng = random.Random(0)
        templates = rng.choices(list(TF32_CHANGES), k=60)
        changes = [
            template.format(repr(rng.choice(TF32_CHANGES[template]))) for template in templates
        ]
        records = []
        for change in [*changes, *OTHER_SETTINGS.splitlines()]:
            exec(change, {"torch": torch})
            records.append((change, read_torch_settings(), current_settings()))
        return records

    def apply_and_compare(saved, expected):
        apply_torch_settings(saved)
        actual = current_settings()
        assert {expression: actual.get(expression) for expression in expected} == expected

    def replay(records):
        # Each record needs a process with the default settings, and a fork is the cheapest one.
        for change, saved, expected in records:
            process = multiprocessing.Process(target=apply_and_compare, args=(saved, expected))
            process.start()
            process.join()
            assert process.exitcode == 0, change

    # Some of the changes cannot be undone, so they are made in a rank.
    (records,) = launch(change_settings_and_record_them, nprocs=1)
    assert sum(len(expected) < len(SETTING_EXPRESSIONS) for _, _, expected in records) > 10
    launch(replay, records, nprocs=1)


def test_ranks_inherit_the_callers_current_torch_settings():
    with torch.autograd.set_detect_anomaly(True):
        assert launch(torch.is_anomaly_enabled) == [True, True]
    assert launch(torch.is_anomaly_enabled) == [False, False]


@pytest.mark.slow
def test_a_script_starts_no_server_before_it_launches():
    code = "import psutil, ddp_tutorial.lab, IPython; from ddp_tutorial import launch; "
    code += "assert not psutil.Process().children()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_log_records_use_the_callers_levels_and_format(capsys, caplog, monkeypatch):
    def log(configure=False):
        if configure:
            logging.basicConfig(level=logging.ERROR, format="own %(message)s")
        logging.getLogger("chatty.part").debug("one")
        logging.getLogger("other").debug("never")
        logging.getLogger("other").info("two")

    def lines(*args):
        launch(log, *args, nprocs=1)
        return capsys.readouterr().out.replace("[rank 0] ", "").splitlines()

    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "chatty")
    assert lines() == ["one", "two"]
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("{levelname} {message}", style="{"))
    monkeypatch.setattr(logging.root, "handlers", [handler])
    assert lines() == ["DEBUG one", "INFO two"]
    assert lines(True) == ["own one"]


def test_a_log_gets_only_the_last_state_of_a_bar(capsys):
    def count():
        list(tqdm(range(3), desc="for terminals", disable=None))
        for _ in tqdm(range(3), desc="outer"):
            list(tqdm(range(50), desc="inner", leave=False, mininterval=0))
        print("half a", end="", flush=True)
        list(tqdm(range(3), leave=False))
        print(" line")
        with open("bar.txt", "w") as file:
            list(tqdm(range(3), file=file))

    launch(count, nprocs=1)
    bar, line = capsys.readouterr().out.splitlines()
    assert bar.startswith("[rank 0] outer: 100%") and line == "[rank 0] half a line"
    assert "3/3" in Path("bar.txt").read_text()


def test_a_bar_updates_on_a_terminal_and_is_erased(monkeypatch):
    def count():
        for step in tqdm(range(2), disable=None, leave=False, mininterval=0):
            while not os.path.exists(f"seen {step}"):
                time.sleep(0.01)
        print("done")

    screen = []

    class Terminal:
        def isatty(self):
            return True

        def flush(self):
            pass

        def write(self, text):
            del screen[len(screen) - text.count("\x1b[A") :]
            screen.extend(text.split("\n")[:-1])
            for step in range(2):
                if f" {step}/2 " in text:
                    Path(f"seen {step}").touch()

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", Terminal())
        launch(count, nprocs=1, timeout=60)
    assert len(screen) == 1 and screen[0].endswith("[rank 0] done")


def test_an_unfinished_bar_shows_its_last_state(capsys):
    def die_halfway():
        with tqdm(total=9, initial=4):
            psutil.Process().kill()

    with pytest.raises(RankError):
        launch(die_halfway, nprocs=1)
    assert "4/9" in capsys.readouterr().out


def test_no_timeout():
    assert launch(lambda: time.sleep(0.1), timeout=None) == [None, None]
    assert run("echo yes", timeout=None) == "yes"


def variables_in(function):
    with pytest.raises(RankError) as caught:
        launch(function, nprocs=1, timeout=60)
    assert "Variables" not in caught.value.summary
    return str(caught.value).partition("Variables in ")[2]


def test_the_users_innermost_frame_is_shown():
    def step(layer, batch, lr=0.1, name="first"):
        return layer(batch["x"])

    def train():
        outer = 1
        step(torch.nn.Linear(3, outer), {"x": torch.ones(2, 5, dtype=torch.float64)})

    assert variables_in(train).splitlines() == [
        "step:",
        "  layer = <Linear>",
        "  batch = {'x': Tensor([2, 5], float64, cpu)}",
        "  lr = 0.1",
        "  name = 'first'",
    ]


def test_huge_or_blocking_variables_are_summarised_safely():
    class Awkward(list):
        def __repr__(self):
            time.sleep(600)

        __len__ = __iter__ = __getattr__ = __repr__

    def fail():
        awkward, huge, text, many = Awkward(), 10**9999, "a b " * 10**6, [0] * 10**6  # noqa: F841
        cycle = [awkward]
        cycle.append(cycle)
        a = b = c = d = e = f = g = h = i = last = 0  # noqa: F841
        return 1 / last

    shown = variables_in(fail)
    assert len(shown) < 600 and shown.endswith("and 3 more")
    for line in ("last = 0", "awkward = <Awkward>", "many = 1000000 items: [0, 0, 0, 0, ...]"):
        assert line in shown


def test_secrets_are_not_shown(monkeypatch):
    monkeypatch.setenv("SOMETHING", "hunter2 again")

    def fail():
        headers, api_key, pair = {"X": "hunter2"}, "hunter2", ("me", "hunter2")  # noqa: F841
        settings, copy, value = os.environ, dict(os.environ), os.environ["SOMETHING"]  # noqa: F841
        url, signed = "https://me:hunter2@127.0.0.1/", "http://127.0.0.1/a?s=hunter2"  # noqa: F841
        text, raw, options = "xy_hunter2-AbCd_EfGh-1234", b"hunter2", {"a": "hunter2"}  # noqa: F841
        tokens = torch.ones(3)  # noqa: F841
        raise ValueError

    shown = variables_in(fail)
    assert "hunter2" not in shown and "tokens = Tensor([3]" in shown and "more" not in shown


@pytest.mark.parametrize(
    "prompt, advice",
    [
        (lambda: breakpoint(), "call it without launch"),
        (lambda: pdb.set_trace(), "call it without launch"),
        (lambda: dist.breakpoint(), "call it without launch"),
        (lambda: input("Go on? "), r"Call input\(\) before launch"),
    ],
)
def test_a_prompt_says_what_to_do_instead(prompt, advice):
    with pytest.raises(RankError, match=advice):
        launch(prompt)


@pytest.fixture
def temp_folder(monkeypatch):
    launch(lambda: None)
    with tempfile.TemporaryDirectory() as name:  # tmp_path is too long for a socket.
        monkeypatch.setenv("TMPDIR", name)
        monkeypatch.setattr(tempfile, "tempdir", name)
        yield Path(name)


@pytest.mark.parametrize(
    "ending", ["return", "raise", "die", pytest.param("hang", marks=pytest.mark.slow)]
)
def test_dataloader_workers_leave_no_temp_folder(temp_folder, ending):
    def load():
        assert tempfile.gettempdir() == str(temp_folder)
        with process_group(device="cpu"):
            batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
            next(batches)
            dist.barrier()
            if ending == "die":
                psutil.Process().kill()
            time.sleep(600 if ending == "hang" else 0)
            assert ending == "return", "on purpose"

    if ending == "return":
        launch(load)
    else:
        with pytest.raises((RankError, HangError), match="on purpose|SIGKILL|not finished"):
            launch(load, timeout=3 if ending == "hang" else 60)
    assert not list(temp_folder.iterdir())


@pytest.mark.parametrize("limit", ["size=1m", "size=1m,nr_inodes=6"])
def test_a_full_temp_folder_is_named(temp_folder, limit):
    def fill_it():
        Path(tempfile.gettempdir(), "mine").write_bytes(bytes(2**21))

    mount = ["mount", "-t", "tmpfs", "-o", limit, "tmpfs", temp_folder]
    require(sys.platform == "linux" and subprocess.run(mount).returncode == 0, "root")
    try:
        for call in [(len, bytes(2**21)), (lambda: torch.ones(2**20),), (fill_it,), (print,)]:
            with pytest.raises((UsageError, RankError), match=f"no space left.*{temp_folder},"):
                launch(*call)
            assert {path.name for path in temp_folder.iterdir()} <= {"mine"}
    finally:
        subprocess.run(["umount", "-l", temp_folder], check=True)
