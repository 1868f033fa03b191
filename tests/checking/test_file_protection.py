"""The script sees its own writes, but the user's files do not change."""

import os
import sys
import tempfile
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from ddp_tutorial import check_script
from ddp_tutorial.instrumenting import programs
from ddp_tutorial.instrumenting.environment import SITECUSTOMIZE_FOLDER
from ddp_tutorial.instrumenting.scratch import SCRATCH_VARIABLE
from support import chats, require, templates
from support.checking import check_edited, edited

SAVE = 'torch.save(model.state_dict(), "model.pt")'


def contents_of(folder):
    return {
        path: (path.lstat().st_mtime_ns, path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in (Path(folder), *Path(folder).rglob("*"))
    }


def make_run_folder(name):
    """Create a folder with the checkpoints and the log of an earlier run."""
    folder = Path(name)
    (folder / "older").mkdir(parents=True)
    torch.save({"epoch": torch.tensor(90)}, folder / "model.pt")
    (folder / "log.txt").write_text("epoch 90\n")
    (folder / "older/model.pt").write_text("precious")
    (folder / "latest.pt").symlink_to("model.pt")
    (folder / "previous").symlink_to("older")
    return folder


def check_saving(code):
    """Run `code` on rank 0 in place of the save, and assert that nothing on disk changes."""
    imports = "import os, shutil, subprocess\nfrom pathlib import Path\n"
    Path("train.py").write_text(edited("manual", {SAVE: imports + code}))
    before = contents_of(".")
    report = check_script("train.py", nodes=1)
    assert contents_of(".") == before
    return report


def check_scenarios(names):
    """Run the scenarios in one script, each with a relative and an absolute path as `out`."""
    code = []
    for name in names:
        relative = make_run_folder(f"{name}-relative")
        absolute = make_run_folder(f"{name}-absolute").absolute()
        for out in (relative, absolute):
            code.append(f"os.chdir({os.getcwd()!r})\nout = Path({str(out)!r})")
            code.append(textwrap.dedent(SCENARIOS[name]))
    return check_saving("\n".join(code))


SCENARIOS = {
    "overwrite_and_append": """
        assert torch.load(out / "model.pt")["epoch"] == 90
        torch.save(model.state_dict(), out / "model.pt")
        model.load_state_dict(torch.load(out / "model.pt", mmap=True))
        with open(out / "log.txt", "a") as log:
            log.write("epoch 1\\n")
        assert (out / "log.txt").read_text() == "epoch 90\\nepoch 1\\n"
        import logging
        logging.basicConfig(filename=out / "log.txt", filemode="w", force=True)
        logging.error("restarted")
        assert "epoch" not in (out / "log.txt").read_text()
    """,
    "delete_and_recreate": """
        shutil.rmtree(out)
        assert not out.exists() and not (out / "older/model.pt").exists()
        (out / "a/b").mkdir(parents=True)
        torch.save(model.state_dict(), out / "a/b/new.pt")
        assert [str(path.relative_to(out)) for path in out.rglob("*.pt")] == ["a/b/new.pt"]
    """,
    "rotate": """
        import tempfile
        os.rename(out / "older", out / "oldest")
        shutil.move(out / "model.pt", out / "model.1.pt")
        with tempfile.NamedTemporaryFile(dir=out, delete=False) as file:
            torch.save(model.state_dict(), file)
        os.replace(file.name, out / "model.pt")
        shutil.copy2(out / "model.pt", out / "log.txt")
        os.chmod(out / "model.1.pt", 0o400)
        assert (out / "oldest/model.pt").read_text() == "precious"
        assert torch.load(out / "model.1.pt")["epoch"] == 90
        names = {"oldest", "model.pt", "model.1.pt", "log.txt", "latest.pt", "previous"}
        assert set(os.listdir(out)) == names
    """,
    "through_links": """
        torch.save(model.state_dict(), out / "latest.pt")
        model.load_state_dict(torch.load(out / "model.pt"))
        (out / "link").symlink_to(out.absolute() / "older")
        assert (out / "link/model.pt").read_text() == "precious"
        (out / "link/model.pt").write_text("gone")
        assert (out / "older/model.pt").read_text() == "gone"
        (out / "latest.pt").unlink()
        (out / "latest.pt").symlink_to("log.txt")
        assert (out / "latest.pt").read_text() == "epoch 90\\n"
    """,
    "repoint_a_linked_folder": """
        assert (out / "previous/model.pt").read_text() == "precious"
        (out / "previous").unlink()
        assert not (out / "previous/model.pt").exists()
        (out / "previous").symlink_to(".")
        assert torch.load(out / "previous/model.pt")["epoch"] == 90
    """,
    "change_directory": """
        (out / "today").mkdir()
        os.chdir(out / "today")
        assert Path("../log.txt").read_text() == "epoch 90\\n"
        Path("../log.txt").write_text("gone")
        torch.save(model.state_dict(), "model.pt")
    """,
    "numpy_and_safetensors": """
        import numpy as np
        from safetensors.torch import load_file, save_file
        save_file(model.state_dict(), out / "model.pt")
        model.load_state_dict(load_file(out / "model.pt"))
        np.save(out / "losses.npy", np.arange(3))
        assert np.load(out / "losses.npy").sum() == 3
        import safetensors.numpy
        safetensors.numpy.save_file({"losses": np.arange(3)}, out / "log.txt")
        assert safetensors.numpy.load_file(out / "log.txt")["losses"].sum() == 3
    """,
    "fast_tokenizer": """
        from tokenizers import Tokenizer, models
        tokenizer = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
        (out / "new").mkdir()
        tokenizer.save(str(out / "new/tokenizer.json"))
        tokenizer.save(path=str(out / "log.txt"))
        for name in ("new/tokenizer.json", "log.txt"):
            assert Tokenizer.from_file(str(out / name)).get_vocab() == {"a": 0}
        tokenizer.model.save(str(out))
        assert (out / "vocab.json").read_text() == '{"a":0}'
    """,
    "memory_maps": """
        (out / "tokens.bin").write_bytes(bytes([1, 2]))
        assert torch.from_file(str(out / "tokens.bin"), size=2, dtype=torch.uint8).sum() == 3
        assert torch.UntypedStorage.from_file(str(out / "tokens.bin"), False, 2).tolist() == [1, 2]
        log = torch.from_file(str(out / "log.txt"), shared=True, size=9, dtype=torch.uint8)
        log[0] = ord("E")
        assert (out / "log.txt").read_text() == "Epoch 90\\n"
        torch.UntypedStorage.from_file(str(out / "older/model.pt"), True, 8)[0] = ord("P")
        assert (out / "older/model.pt").read_text() == "Precious"
    """,
    "torchscript": """
        torch.jit.save(torch.jit.script(model), out / "model.pt")
        torch.jit.trace(model, inputs).save(str(out / "new.pt"))
        assert torch.equal(*(torch.jit.load(out / name)(inputs) for name in ("model.pt", "new.pt")))
    """,
    "sqlite": """
        import sqlite3
        with sqlite3.connect(out / "log.db") as database:
            database.execute("create table steps (loss)")
        with sqlite3.dbapi2.connect(f"file:{out}/log.db?mode=rw", uri=True) as database:
            database.execute("insert into steps values (1)")
        assert (out / "log.db").stat().st_size > 0
    """,
    "archives": """
        import bz2, tarfile
        with tarfile.open(out / "model.pt", "w") as archive:
            archive.add(out / "log.txt", "older/model.pt")
        with tarfile.open(out / "model.pt") as archive:
            archive.extractall(out)
        assert (out / "older/model.pt").read_text() == "epoch 90\\n"
        with bz2.open(out / "log.txt", "wt") as log:
            log.write("gone")
        assert (out / "log.txt").read_bytes().startswith(b"BZ")
    """,
    "relative_to_a_descriptor": """
        folder = os.open(out, os.O_RDONLY)
        os.unlink("log.txt", dir_fd=folder)
        os.rename("model.pt", "moved.pt", src_dir_fd=folder, dst_dir_fd=folder)
        assert set(os.listdir(out)) == {"older", "moved.pt", "latest.pt", "previous"}
    """,
    "import_what_was_written": """
        import importlib, sys
        sys.path.insert(0, str(out.absolute()))
        package = importlib.import_module("older")
        (out / "older/metric").mkdir()
        (out / "older/metric/__init__.py").write_text(f"FOLDER = {str(out)!r}")
        assert importlib.import_module("older.metric").FOLDER == str(out)
        del sys.path[0], sys.modules["older"], sys.modules["older.metric"]
    """,
    "shell": """
        os.system(f"rm -rf {out}")
        subprocess.run(["cp", out / "log.txt", out / "model.pt"], check=True)
        subprocess.check_call(f"echo gone > {out}/log.txt", shell=True)
        os.system(f"mkdir -p {out}/new")
        torch.save(model.state_dict(), out / "new/model.pt")
        assert subprocess.check_output(["echo", "read"]) == b"read\\n"
    """,
}


def test_python_file_operations_leave_the_users_files_unchanged():
    report = check_scenarios([name for name in SCENARIOS if name != "shell"])
    assert report.exit_code == 0 and "was skipped" not in str(report), str(report)


def test_ranks_that_open_one_file_for_update_all_see_the_whole_file():
    size = 50_000_000
    Path("rows.bin").write_bytes(bytes(size))
    code = f"""
        import time
        dist.barrier()
        time.sleep(0.005 * rank)
        with open("rows.bin", "r+b") as file:
            assert file.seek(0, 2) == {size}
        if rank == 0:
    """
    _, report = check_edited("manual", {"if rank == 0:": code})
    assert report.exit_code == 0, str(report)


def test_shell_commands_that_write_are_skipped():
    report = check_scenarios(["shell"])
    assert report.exit_code == 0 and "was skipped" in str(report), str(report)


def has_landlock():
    code = "from ddp_tutorial.instrumenting.landlock import forbid_writing_outside as forbid"
    return os.system(f"{sys.executable} -c '{code}; exit(not forbid([]))'") == 0


def test_compiled_code_cannot_write_either():
    if not has_landlock():
        pytest.skip("needs Linux with Landlock")
    Path("out").mkdir()
    report = check_saving("""import ctypes
if ctypes.CDLL(None, use_errno=True).creat(b"out/model.pt", 0o600) < 0:
    raise OSError(os.strerror(ctypes.get_errno()))""")
    assert report.exit_code == 2 and "file protection may be the cause" in str(report)


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")
def test_files_in_shared_memory_are_unchanged_and_workers_can_still_use_it():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        out = make_run_folder(f"{name}/out")
        segment = Path(f"{name}-segment")
        Path("clean.sh").write_text(f"rm {out}/log.txt")
        before = contents_of(name)
        code = f"""
            from multiprocessing.shared_memory import SharedMemory
            out = Path("{out}")
            subprocess.run(["tar", "cf", out / "model.pt", "train.py"])
            subprocess.run(["sh", "clean.sh"])
            os.system(f"echo gone > {{out}}/log.txt")
            torch._C.PyTorchFileWriter(str(out / "older/model.pt")).write_end_of_file()
            shutil.rmtree(out)
            assert not out.exists()
            assert len(list(torch.utils.data.DataLoader(inputs[:4], num_workers=1))) == 4
            memory = SharedMemory("{segment.name}", create=True, size=8)
            memory.buf[0] = 7
            attached = SharedMemory(memory.name)
            assert attached.buf[0] == 7
        """
        report = check_saving(textwrap.dedent(code))
        assert report.exit_code == 0, str(report)
        assert contents_of(name) == before and not segment.exists()


def test_the_hugging_face_cache_is_read_but_not_changed(monkeypatch):
    require(find_spec("huggingface_hub"), "huggingface_hub")
    monkeypatch.setenv("HF_HOME", os.path.abspath("home"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    repository = Path("home/hub/models--me--tiny")
    for name, text in {"refs/main": "1", "snapshots/1/config.json": "cached"}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    code = f"""
        import ctypes
        from huggingface_hub import hf_hub_download
        cached = Path(hf_hub_download("me/tiny", "config.json", local_files_only=True))
        assert cached.read_text() == "cached"
        cached.with_name("vocab.txt").write_text("downloaded")
        downloaded = hf_hub_download("me/tiny", "vocab.txt", local_files_only=True)
        assert ctypes.CDLL(None).access(downloaded.encode(), os.R_OK) == 0
        shutil.rmtree("{repository}")
    """
    report = check_saving(textwrap.dedent(code))
    assert report.exit_code == 0, str(report)


@pytest.mark.slow
def test_a_huge_memory_map_is_not_copied():
    with open("rows.bin", "wb") as file:
        file.truncate(2**30 + 1)
    code = """
        import numpy as np
        rows = np.memmap("rows.bin")
        rows[0] = 7
        rows.flush()
        assert rows[0] == 7 and os.stat("rows.bin").st_blocks * 512 < 2**20
    """
    _, report = check_edited("manual", {SAVE: "import os\n" + textwrap.dedent(code)})
    assert report.exit_code == 0, str(report)
    with open("rows.bin", "rb") as file:
        assert file.read(1) == bytes(1)


@pytest.mark.parametrize(
    "command, is_safe",
    [
        ("git rev-parse HEAD 2>/dev/null", True),
        ("scontrol show hostnames $SLURM_NODELIST | head -n1", True),
        ("nvidia-smi --query-gpu=name --format=csv", True),
        (f"OMP_NUM_THREADS=1 {sys.executable} -u prepare.py", True),
        (f"{sys.executable} -I prepare.py", False),
        (f"PYTHONPATH=. {sys.executable} prepare.py", False),
        ("tar cf results.tar out", False),
        ("ls && ./clean.sh", False),
        ("ls\n./clean.sh", False),
        ('echo "$(./clean.sh)"', False),
        ("cat log.txt >>/dev/shm/log.txt", False),
        ("git checkout .", False),
        ("curl -L -o data.zip http://localhost/data.zip", False),
    ],
)
def test_which_commands_may_run_without_landlock(command, is_safe):
    environment = {SCRATCH_VARIABLE: "scratch", "PYTHONPATH": str(SITECUSTOMIZE_FOLDER)}
    assert programs.is_known_to_be_safe(["sh", "-c", command], environment) == is_safe


def test_rewritten_modules_leave_no_cached_bytecode():
    Path("helper.py").write_text("total = 0\nfor number in range(3):\n    total += number\n")
    report = check_saving("import helper\nassert helper.total == 3")
    assert report.exit_code == 0, str(report)


def assert_resumes_without_changes(name, *args):
    """Stop a run on one rank, and check the same run on three, each with two micro-batches."""
    args = [*args, "--batch-size", 2, "--out", "out"]
    stopping = templates.edited(name, after_step="step == 3 and signal.raise_signal(15)")
    error = templates.error_on_warm_ranks(stopping, *args, "--accumulate", 6, ranks=1)
    assert "Stopped by a signal" in error
    has_resumed = "assert all(state['step'] > 3 for state in optimizer.state.values())"
    script = templates.edited(name, after_step=has_resumed)

    before = contents_of(".")
    report = check_script(script, [*args, "--accumulate", 2], nodes=3, nproc_per_node=1)
    assert contents_of(".") == before
    assert report.exit_code == 0 and report["findings"] == [], str(report)
    rules = {"replicas-differ", "same-data", "wrong-gradient", "several-writers", "extra-sync"}
    assert rules <= set(report["passed"]), str(report)


@pytest.mark.slow
def test_a_stopped_pretraining_run_is_resumed_and_left_unchanged():
    assert_resumes_without_changes("train_lm.py", "--width", 16, "--layers", 1)


@pytest.mark.slow
def test_a_stopped_fine_tuning_run_is_resumed_and_left_unchanged():
    require(find_spec("transformers"), "transformers")
    model = chats.save_tiny_model()
    data = chats.write_chats(chats.random_chats(60))
    assert_resumes_without_changes("finetune_lm.py", "--model", model, "--data", data)
