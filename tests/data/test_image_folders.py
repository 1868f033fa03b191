"""Folder layouts that load_images accepts, warns about or rejects."""

import os

import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

from ddp_tutorial import UsageError, launch, load_images


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def write_images(root, *folders, count=5, suffix="png"):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            Image.new("RGB", (4, 4)).save(root / folder / f"{number}.{suffix}")


def files(root, split):
    return [str(path.relative_to(root)) for path, _ in load_images(root, split).samples]


def folders(root, split):
    return sorted({os.path.dirname(name) for name in files(root, split)})


def test_samples_and_their_order_match_torchvision(root, tmp_path, capsys):
    write_images(
        root / "train", "b", "b/x", "b/x/y", "b/x-1", "b/x z", "B/deep/er", "a.jpg", "10", "9"
    )
    for suffix in ("JPEG", "ppm", "pgm", "bmp", "tiff", "webp"):
        write_images(root / "train", "b", count=11, suffix=suffix)
    write_images(tmp_path, "elsewhere", "set/test/b")
    (root / "train/linked").symlink_to(tmp_path / "elsewhere")
    (root / "train/9/more").symlink_to(tmp_path / "elsewhere")
    (root / "train/9/one.png").symlink_to(tmp_path / "elsewhere/0.png")
    ours, theirs = load_images(root), ImageFolder(root / "train")
    assert [(str(path), label) for path, label in ours.samples] == theirs.samples
    assert ours.classes == theirs.classes
    assert capsys.readouterr().err == ""


def test_every_fifth_image_of_a_class_is_held_out(root):
    write_images(root, "a", count=11)
    write_images(root, "b", "b/more", count=3)
    assert files(root, "test") == ["a/3.png", "a/8.png", "b/more/1.png"]
    assert len(set(files(root, "train") + files(root, "test"))) == 17


@pytest.mark.parametrize(
    "train, test",
    [
        ("train", "valid"),
        ("train", "validation"),
        ("Train", "Test"),
        ("TRAINING", "testing"),
        ("Training Data", "Validation Data"),
        ("train2017", "val2017"),
        ("training_set/training_set", "test_set/test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/pets/train", "archive/pets/val"),
    ],
)
def test_common_split_names_are_recognised(root, train, test):
    write_images(root, f"{train}/cat", f"{train}/dog", f"{test}/dog", "__MACOSX/archive")
    assert load_images(root).classes == ["cat", "dog"] and len(load_images(root)) == 10
    assert folders(root, "test") == [f"{test}/dog"]
    assert {label for _, label in load_images(root, "test").samples} == {1}


@pytest.mark.parametrize(
    "present, chosen, skipped",
    [
        (["test/a", "val/a"], "test/a", "val"),
        (["test", "valid/a"], "valid/a", "test"),
        (["test/unknown", "val/a"], "val/a", "test"),
        (["test1/a", "val/a"], "val/a", "test1"),
        (["extra/a", "val/a"], "val/a", "extra"),
    ],
)
def test_an_unused_held_out_folder_is_reported(root, capsys, present, chosen, skipped):
    write_images(root, "train/a", "train/b", *present)
    assert len(files(root, "train")) == 10 and folders(root, "test") == [chosen]
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Skipped") and line.endswith(f"{root / skipped}.")


@pytest.mark.parametrize(
    "parent, siblings", [("train", []), ("zip/pets", []), ("train", ["test1"]), ("Train", ["Test"])]
)
def test_without_a_labelled_test_folder_a_fifth_is_held_out(root, capsys, parent, siblings):
    write_images(root, f"{parent}/cat", f"{parent}/dog", *siblings)
    assert files(root, "test") == [f"{parent}/cat/4.png", f"{parent}/dog/4.png"]
    assert len(files(root, "train")) == 8
    assert capsys.readouterr().err.count("a fifth") == len(siblings)


def test_nothing_is_held_out_next_to_an_unlabelled_test_folder(root):
    write_images(root, "train/cat", "train/dog", "test")
    assert len(load_images(root)) == 10
    with pytest.raises(UsageError, match="give .*set/train to hold out a fifth"):
        load_images(root, "test")


@pytest.mark.parametrize(
    "classes, warnings",
    [(["bus", "train"], 1), (["invalid", "valid"], 1), (["bullet_train", "test_tube"], 0)],
)
def test_a_class_may_be_named_like_a_split(root, capsys, classes, warnings):
    write_images(root, *classes)
    assert load_images(root).classes == classes
    assert capsys.readouterr().err.count("named like a split") == warnings


@pytest.mark.parametrize(
    "layout, message",
    [
        (["train", "test1"], "Found no train images in .*set/train"),
        (["Train", "Valid"], "Found no train images"),
        (["."], "one subfolder for each class"),
        (["val/a", "test/a"], "a split or a class"),
        (["train/a", "train/b", "holdout/a"], "a split or a class"),
        (["cat", "dog", "test/cat"], "a split or a class"),
        (["cat/train", "cat/test", "dog/train", "dog/test"], "splits of its own"),
        (["v1/pets/train/a", "v1/pets/val/a", "figures"], "splits of its own"),
    ],
)
def test_splits_are_never_mistaken_for_classes(root, layout, message):
    write_images(root, *layout)
    with pytest.raises(UsageError, match=message):
        load_images(root)


def test_a_test_class_that_training_lacks_is_rejected(root):
    write_images(root, "train/a", "train/b", "valid/a", "valid/c")
    with pytest.raises(UsageError, match="valid/c is not a class"):
        load_images(root, "test")


def test_each_kind_of_skipped_file_gets_one_warning(root, capsys):
    write_images(root, ".", "a", "c")
    (root / "b").mkdir()
    for name in ("a/1.heic", "a/.2.png", "c/notes.txt", "c/Thumbs.db", "c/._1.png", ".DS_Store"):
        (root / name).touch()
    os.mkfifo(root / "c/pipe.png")
    train, test = load_images(root), load_images(root, "test")
    assert (len(train), len(test), train.classes) == (8, 2, ["a", "b", "c"])
    assert [line.split(": ")[1] for line in capsys.readouterr().err.splitlines()] == [
        f"{root}/0.png and 4 more.",
        f"{root}/b.",
        f"{root}/a/.2.png and 3 more.",
    ]


@pytest.mark.parametrize(
    "layout",
    [["pets", "pets/cat", "pets/dog"], ["essai/chat", "essai/chien", "jeu/chat", "jeu/chien"]],
)
def test_a_class_whose_subfolders_may_be_the_classes_gets_a_warning(root, capsys, layout):
    write_images(root, *layout)
    load_images(root)
    assert "its subfolders may be the classes" in capsys.readouterr().err


@pytest.mark.parametrize("link", ["c", "a/more", "a/9.png"])
@pytest.mark.parametrize("target", ["unmounted", "itself"])
def test_a_broken_link_is_rejected(root, link, target):
    write_images(root, "a", "b")
    (root / link).symlink_to(root / link if target == "itself" else root / target)
    with pytest.raises(UsageError, match=f"{link} is a broken link"):
        load_images(root)


@pytest.mark.parametrize("link, target", [("a/up", "."), ("a/up", ".."), ("up", "."), ("up", "..")])
def test_a_link_that_loops_is_not_followed(root, capsys, link, target):
    write_images(root, "a", "b")
    (root / link).symlink_to(target)
    assert folders(root, "train") == ["a", "b"] == load_images(root).classes
    assert f"{root / link}." in capsys.readouterr().err


def test_ranks_list_the_same_samples_and_only_one_warns(root, capsys):
    write_images(root, ".", "a/x", "a/y", "b")
    first, second = launch(lambda: load_images(root).samples)
    assert first == second and len(first) == 12
    assert "".join(capsys.readouterr()).count("Skipped") == 1
