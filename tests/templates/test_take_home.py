"""What is promised of every file that people copy to a bare node."""

import ast
import importlib.metadata
import shutil
import sys
from pathlib import Path

import pytest

from ddp_tutorial.launching.shell import run
from support import SCRIPTS, accuracy, words
from support.environments import environment_with_only, with_requirements

FILES = sorted(SCRIPTS.glob("templates/*.py"))


def streams(path):
    return path.stem in ("train_streaming", "07_webdataset")


def promised(path):
    return ("torch", "torchvision", *(["webdataset"] if streams(path) else []))


def outside_imports(path):
    """Every import in the file, also those in functions that a short run would not call."""
    modules = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
    return {module.split(".")[0] for module in modules} - sys.stdlib_module_names


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_template_opens_with_its_commands_and_the_users_parts(path):
    tree = ast.parse(path.read_text())
    assert outside_imports(path) == ({"torch", "webdataset"} if streams(path) else {"torch"})
    header = ast.get_docstring(tree).lower()
    assert all(part in header for part in ("one gpu", "one node", "two nodes", "left out"))
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    assert functions[:2] == ["build_model", "build_data"]


def test_what_a_template_takes_over_from_the_one_before_is_unchanged():
    def functions(name):
        text = (SCRIPTS / f"templates/train_{name}.py").read_text()
        definitions = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
        return {node.name: ast.get_source_segment(text, node) for node in definitions}

    always = {"parse_args", "train"}
    for old, new, changed in [
        ("single", "ddp", always | {"evaluate", "main"}),
        ("ddp", "resumable", always | {"main"}),
        ("resumable", "streaming", always | {"epoch_batches"}),
    ]:
        before, after = functions(old), functions(new)
        assert {name for name in before if before[name] != after.get(name)} == changed
    for name in ("join_group", "save_atomically", "sum_over_ranks", "from_all_ranks", "main"):
        assert functions("lm")[name] == functions("resumable")[name]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_it_imports_only_what_it_promises(path):
    providers = importlib.metadata.packages_distributions()
    allowed = with_requirements(promised(path))
    for module in outside_imports(path):
        assert allowed.keys() & providers.get(module, ()), f"{path.name} imports {module}"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_copied_alone_it_trains_in_a_bare_environment(path, tmp_path_factory):
    python = environment_with_only(tmp_path_factory.mktemp("env"), promised(path))
    for absent in ("ddp_tutorial", "tqdm"):
        assert "No module" in run(words(python, "-c", f"import {absent}"), fails=True)
    shutil.copy(path, ".")
    ranks = 1 if path.stem == "train_single" else 2
    launcher = f"torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node={ranks}"
    is_template = path.parent.name == "templates"
    length = {"train_lm": "--steps 100"}.get(path.stem, "" if is_template else "5")
    output = run(f"{words(python)} -m {launcher} {path.name} {length} --out 'mes résultats'")
    if path.stem == "train_lm":
        assert float(output.partition("Test loss: ")[2].split()[0]) < 2.8
        assert Path("mes résultats/model.pt").is_file()
        return
    assert accuracy(output) >= 0.75
    if is_template:
        assert output.splitlines()[-1].startswith("Test accuracy")
        assert Path("mes résultats/model.pt").is_file()
    else:
        assert "Data: synthetic" in output
