"""Exporting a template includes the learner's edits, or fails with the reason."""

import re
import runpy
import shutil
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from ddp_tutorial.course.kernel_templates import copy_template
from ddp_tutorial.course.lessons import find_lesson
from ddp_tutorial.course.outlines import read_outline
from ddp_tutorial.course.templates import code_cells, join_parts, read_part
from ddp_tutorial.errors import UsageError
from support import SCRIPTS
from support.kernel import Kernel

FIRST = "# mine.py, part 1 of 2\ndef answer():\n    return 1"
SECOND = "# mine.py, part 2 of 2\ndef main():\n    print(answer())"
EXPORT = 'export_template("mine.py", "out")'
# Importing these from `lab` would also start the rank launcher, which imports torch.
IMPORTS = "from ddp_tutorial.course.kernel_templates import export_template, outline_template"

BASE = """import math

# ----- Old title -----
def unused():
    return 0

SCALE = 10

def answer():
    return SCALE

# ----- Another title -----
def main():
    print("base")

if __name__ == '__main__':
    main()
"""
HEADER = "# mine.py, part 1 of 2\nimport math"
OUTLINE = """outline_template(
    "mine.py", {"Run": ["main"], "Rest": ["answer"]}, based_on="base.py", removed=["unused"]
)"""
DERIVED = [HEADER, OUTLINE, SECOND]
EXTRA = "# mine.py, part 3 of 3\n"


def save(path, *sources):
    nbformat.write(new_notebook(cells=[new_code_cell(source) for source in sources]), path)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("JPY_SESSION_NAME", str(tmp_path / "open.ipynb"))  # As JupyterLab does.
    save("open.ipynb", FIRST, SECOND)
    kernel = Kernel(tmp_path, IMPORTS)
    yield kernel
    kernel.close()


@pytest.fixture
def exported(kernel, capsys):
    """Export from the kernel, and return what the script prints."""

    def export_and_run():
        kernel.run(EXPORT)
        runpy.run_path("out/mine.py", run_name="__main__")
        return capsys.readouterr().out.strip()

    return export_and_run


@pytest.fixture
def export_error(kernel):
    return lambda: kernel.run(EXPORT, error="UsageError").traceback.rpartition("UsageError")[2]


def test_export_template_writes_the_cells_as_last_run_or_explains_why_not(
    kernel, exported, export_error
):
    kernel.run(SECOND)
    assert "Part 1 of mine.py has not been run" in export_error()

    kernel.run(FIRST.replace("return 1", "return 2"))  # Edited and run, but not saved.
    assert exported() == "2"

    save("open.ipynb", FIRST.replace("return 1", "return 3"), SECOND)  # Saved, but not run.
    assert "Part 1 of mine.py has been edited in open.ipynb" in export_error()
    kernel.run(FIRST.replace("return 1", "return 3"))
    assert exported() == "3"

    kernel.run("def answer():\n    return 4")
    message = export_error()
    assert "`answer` was last defined in a cell that is not part of mine.py" in message
    assert "`# mine.py, part 1 of`" in message

    kernel.run("def helper():\n    return 5")
    kernel.run(FIRST.replace("return 1", "return helper()"))
    assert "mine.py uses `helper`, which none of its parts defines" in export_error()

    kernel.run(FIRST + "\n%pwd")
    assert "Part 1 of mine.py is not plain Python" in export_error()
    assert "return 3" in Path("out/mine.py").read_text()

    kernel.run(FIRST.replace("return 1", "import math\n    return math.floor(6.5)"))
    assert exported() == "6"

    Path("out/mine.py").write_text("# edited in the file")
    assert exported() == "6"
    assert "# edited in the file" in [path.read_text() for path in Path("out").glob("*.bak")]


def test_no_magic_or_other_line_makes_an_edit_go_missing(kernel, exported, export_error):
    kernel.run(FIRST)
    kernel.run(SECOND)
    magics = ["%%time", "%%capture out\n%%time", "%%prun -q", "\n\n%%time\n\n# A note.\n"]
    for value, above in enumerate([*magics, "\n  ", "# A note.", "import os"], 2):
        kernel.run(above + "\n" + FIRST.replace("return 1", f"return {value}"))
        assert exported() == str(value)
    assert "import os" in Path("out/mine.py").read_text()

    for magic in ("%pwd", "%%timeit -n1 -r1", "%%writefile part.py", "%%time\n%pwd"):
        kernel.run(f"{magic}\n{FIRST}")
        assert "Part 1 of mine.py is not plain Python" in export_error()

    for magic in ("%%time", "%pwd", "folder = %pwd"):
        kernel.run(FIRST)
        kernel.run(f"{magic}\ndef answer():\n    return 7")
        assert "`answer` was last defined in a cell that is not part" in export_error()

    kernel.run(FIRST)
    kernel.run("%%writefile other.py\ndef answer():\n    return 8")  # This defines nothing.
    assert exported() == "1"

    kernel.run(FIRST + "\n" + SECOND.replace("answer()", "9"))  # Two cells merged into one.
    assert "`main` was last defined in part 1 of mine.py" in export_error()


def derive(*cells, base=BASE):
    return join_parts("mine.py", cells, "is missing", {"base.py": base}.__getitem__)


def output_of(script, capsys):
    exec(script, {"__name__": "__main__"})
    return capsys.readouterr().out.strip()


def test_an_outline_orders_the_file_and_inherits_what_no_part_defines():
    assert derive(*DERIVED) == "\n\n\n".join(
        [
            "import math\n\n" + "# ----- Run ".ljust(100, "-"),
            "def main():\n    print(answer())",
            "# ----- Rest ".ljust(100, "-"),
            "SCALE = 10\n\ndef answer():\n    return SCALE",
            'if __name__ == "__main__":\n    main()\n',
        ]
    )


@pytest.mark.parametrize(
    "added, expected",
    [
        ([EXTRA + "def answer():\n    return 2"], "2"),
        ([EXTRA + "SCALE = 3\ndef answer():\n    return SCALE"], "3"),
        ([EXTRA + "def four():\n    return 4\ndef answer():\n    return four()"], "4"),
        ([EXTRA + "def answer():\n    return five()\ndef five():\n    return 5"], "5"),
        ([EXTRA + "def six():\n    return 6", SECOND.replace("answer", "six")], "6"),
        ([EXTRA + "def main():\n    print(7)"], "7"),
    ],
)
def test_a_learners_extra_part_is_exported_and_inherited(added, expected, capsys):
    script = derive(*DERIVED, *added)
    assert output_of(script, capsys) == expected
    assert script.count("def answer") == script.count("def main") == 1
    assert derive(HEADER.replace("of 2", "of 1"), OUTLINE, base=script) == script


@pytest.mark.parametrize(
    "cell, message",
    [
        (OUTLINE.replace('"answer"', '"answer", "typo"'), "lists `typo`, which nothing defines"),
        (OUTLINE.replace('"unused"', '"answer"'), "lists `answer`, which nothing defines"),
        (OUTLINE.replace('["unused"]', "names"), "Write them out as literals"),
        ("%%time\n" + OUTLINE, "cannot read the cell that calls outline_template"),
        (OUTLINE + "\n!ls", "cannot read the cell that calls outline_template"),
        (OUTLINE.replace("removed", "dropped"), "takes a file name, `sections`"),
        (SECOND.replace("answer", "unused"), "uses `unused`, which none of its parts defines"),
        (SECOND.replace("answer", "os.getpid"), "Import it in part 1"),
        (EXTRA + "SCALE = 3", "would define `SCALE` twice"),
        (HEADER + "\ndef answer():\n    return 2", "would define `answer` twice"),
        ("# mine.py, part 4 of 4", "Part 3 of mine.py is missing"),
    ],
)
def test_a_mistake_in_an_outline_or_a_part_is_named(cell, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        derive(*DERIVED, cell)


def test_the_kernel_has_the_functions_that_the_file_gets(kernel, exported, export_error):
    def in_kernel():
        return kernel.run("main()").output.strip()

    Path("notebooks").mkdir()
    Path("notebooks/01_single_gpu.ipynb").touch()  # This makes the folder a learner's course.
    Path("scripts/templates").mkdir(parents=True)
    Path("scripts/templates/base.py").write_text(BASE)

    kernel.run("names = []\n" + OUTLINE.replace('["unused"]', "names"))  # Fixed by the next run.
    assert [kernel.run(cell).output for cell in DERIVED] == ["", "", ""]
    assert in_kernel() == exported() == "10"
    source = kernel.run("import inspect; print(inspect.getsource(answer))").output
    assert source.strip() == "def answer():\n    return SCALE"

    kernel.run("SCALE = 20")
    assert "`SCALE` was last set to 20, but mine.py would get 10" in export_error()
    kernel.run(OUTLINE)
    assert in_kernel() == exported() == "10"

    kernel.run("def answer():\n    return 2")
    assert "run the cell that calls outline_template" in export_error()
    kernel.run(OUTLINE)
    assert in_kernel() == exported() == "10"

    kernel.run(EXTRA + "def answer():\n    return 3")
    kernel.run(OUTLINE)
    assert in_kernel() == exported() == "3"

    kernel.run(EXTRA + "def main():\n    print(-answer())")
    kernel.run(OUTLINE)
    assert in_kernel() == exported() == "-10"

    kernel.run(SECOND)  # Part 3 would still replace this in the file.
    assert "`main` was last defined in part 2 of mine.py" in export_error()


def test_a_learner_who_redefines_build_model_in_lesson_04_is_told_what_to_type(kernel):
    for cell in code_cells(find_lesson("04")):
        if read_part(cell) or read_outline(cell):
            kernel.run(cell)
    export = 'export_template("train_ddp.py", "out")'
    mine = "def build_model():\n    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))"
    kernel.run(mine)

    message = kernel.run(export, error="UsageError").traceback
    label = re.search(r"(?m)^# train_ddp.py, part \d+ of \d+$", message)[0]
    kernel.run(f"{label}\n{mine}")
    kernel.run(export)

    template = (SCRIPTS / "templates/train_ddp.py").read_text()
    original = re.search(r"(?s)def build_model.*?(?=\n\n\n)", template)[0]
    assert Path("out/train_ddp.py").read_text() == template.replace(original, mine)


def test_an_edit_in_lesson_01_reaches_the_later_templates(cli):
    cli("init", ".")
    edit("notebooks/01_single_gpu.ipynb", "nn.GELU()", "nn.Tanh()")
    assert "train_ddp.py is out of date" in cli("export", "04", "--check")[2]
    assert cli("export")[0] == 0
    for name in ("train_single.py", "train_ddp.py", "train_resumable.py"):
        original = (SCRIPTS / "templates" / name).read_text()
        edited = Path("scripts/templates", name).read_text()
        assert edited == original.replace("nn.GELU()", "nn.Tanh()") != original


def test_copy_template_keeps_an_edited_copy(capsys):
    path = Path(copy_template("train_ddp.py", "out"))
    copy_template("train_ddp.py", "out")
    assert list(Path("out").iterdir()) == [path]

    path.write_text("# mine")
    copy_template("train_ddp.py", "out")
    assert "out/train_ddp.py.1.bak" in capsys.readouterr().out
    assert Path("out/train_ddp.py.1.bak").read_text() == "# mine"
    assert path.read_bytes() == (SCRIPTS / "templates/train_ddp.py").read_bytes()


def test_the_command_names_the_notebook_that_it_read(cli):
    cli("init", ".")
    edit("notebooks/04_multi_gpu.ipynb", "default=0.03", "default=0.5")
    code, out, _ = cli("export", "04", "--template", "-o", "mine.py")
    assert code == 0 and "from 04_multi_gpu.ipynb, as it was last saved" in out
    assert "default=0.5" in Path("mine.py").read_text()
    assert "04_multi_gpu.ipynb" in cli("export", "04", "--template", "-o", "mine.py")[1]
    assert "train_ddp.py is out of date" in cli("export", "--check")[2]


@pytest.mark.parametrize("command", [["export", "04"], ["run", "04"], ["export"]])
def test_a_copy_of_a_lesson_is_never_mistaken_for_the_lesson(cli, command):
    cli("init", ".")
    shutil.copy("notebooks/04_multi_gpu.ipynb", "notebooks/04_backup.ipynb")
    edit("notebooks/04_multi_gpu.ipynb", "default=0.03", "default=0.5")
    code, _, errors = cli(*command)
    assert code == 2 and "04_backup" in errors and "04_multi_gpu" in errors
    assert cli("export", "04_multi_gpu")[0] == 0
    assert "default=0.5" in Path("scripts/templates/train_ddp.py").read_text()


def test_export_rejects_an_incomplete_or_missing_template(cli):
    save("half.ipynb", FIRST)
    assert "Part 2 of mine.py is not in half.ipynb" in cli("export", "half.ipynb")[2]
    assert "builds no template" in cli("export", "05", "--template")[2]
    assert not Path("scripts").exists()
