"""How train_streaming.py finds, opens and reads shards. These tests start no ranks."""

import base64
import bz2
import gzip
import io
import lzma
import os
import subprocess
import tarfile
import traceback
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
from PIL import Image

from support.shards import serving, tar_bytes, tar_of_labels, write_file
from support.templates import TEMPLATES

SECRET = "MADEUPSECRET"
WHOLE = tar_of_labels(range(100))
CUT = 10 * 1024  # The offset of the eleventh sample's header.


@pytest.fixture(scope="module")
def template():
    path = TEMPLATES / "train_streaming.py"
    module = ModuleType("train_streaming")
    exec(compile(path.read_text(), path, "exec"), vars(module))
    module.log = print  # The real one needs a process group.
    return module


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def waits(template, monkeypatch):
    """The seconds that the template has asked to sleep for."""
    seconds = []
    monkeypatch.setattr(template, "time", SimpleNamespace(sleep=seconds.append))
    return seconds


def find(template, *flags):
    """The file names of the training shards and of the test shards."""
    splits = template.find_shards(template.parse_args(list(flags)))
    return [[Path(shard).name for shard in shards] for shards in splits]


def labels(template, shard):
    return [int(sample["cls"]) for sample in template.read_shards([shard])]


def write_shards_named(names):
    for name in names.split():
        write_file(f"data/{name}", WHOLE)


@pytest.mark.parametrize(
    "training, held_out",
    [
        ("train-0.tar train-1.tar", "test-0.tar"),
        ("shard-00.tar shard-01.tar", "test-00.tar"),
        ("imagenet-train-0.tar", "imagenet-val-0.tar imagenet-validation-0.tar"),
        ("0.tar 1.tgz 2.tar.gz", "dev0.tar eval_0.tar heldout.tar holdout-0.tar valid.tar"),
        ("Train_0.tar", "TEST_0.tar Testing-0.tar testset.tar valset.tar"),
        ("train2017.tar", "val2017.tar"),
        ("pretrain-0.tar", "pretrain-test-0.tar"),
        ("contest-0.tar device-0.tar latest-0.tar retrieval-0.tar values-0.tar", "test.tar"),
    ],
)
def test_a_folders_test_shards_are_never_trained_on(training, held_out, template, capsys):
    write_shards_named(f"{training} {held_out} index.json ._{training.split()[0]}")
    assert find(template, "--shards", "data") == [training.split(), []]
    assert "shards for training, such as data/" in capsys.readouterr().out
    both = find(template, "--shards", "data", "--test-shards", "data")
    assert both == [training.split(), held_out.split()]


def test_beside_train_shards_those_of_an_unknown_split_are_not_trained_on(template):
    write_shards_named("train-0.tar query-0.tar")
    assert find(template, "--shards", "data") == [["train-0.tar"], []]


def test_a_pattern_is_taken_as_it_is(template):
    write_shards_named("test-0.tar test-1.tar")
    assert find(template, "--shards", "data/test-{0..1}.tar") == [["test-0.tar", "test-1.tar"], []]


@pytest.mark.parametrize(
    "flags, error",
    [
        ("--shards nowhere", "There is no shard nowhere"),
        ("--shards data/{0..2}.tar", "There is no shard data/2.tar"),
        ("--shards data --test-shards 9.tar", "There is no shard 9.tar"),
        ("--shards empty/", "empty has no shards"),
        ("--shards data/only", "data/only has no shards of the right split"),
        ("--shards data --test-shards data", "data/0.tar is in both"),
        ("--shards data --test-shards empty/../data/1.tar", "data/1.tar is in both"),
    ],
)
def test_the_error_names_shards_that_cannot_be_used(flags, error, template):
    write_shards_named("0.tar 1.tar only/test-0.tar")
    Path("empty").mkdir()
    with pytest.raises(SystemExit, match=error):
        find(template, *flags.split())


def test_test_shards_need_training_shards(template, capsys):
    with pytest.raises(SystemExit):
        template.parse_args(["--test-shards", "data"])
    assert "--test-shards needs --shards" in capsys.readouterr().err


def gzip_with_a_flipped_byte():
    """The label 77 becomes 76. Only gzip's checksum shows it."""
    stored = gzip.compress(WHOLE, compresslevel=0, mtime=0)
    assert stored.count(b"\x0077\0") == 1
    return stored.replace(b"\x0077\0", b"\x0076\0")


DAMAGED = {
    "empty": b"",
    "cut between two files": WHOLE[:CUT],
    "cut inside a header": WHOLE[: CUT + 100],
    "cut inside a file": WHOLE[: CUT + 513],
    "unfinished download": WHOLE[:CUT].ljust(len(WHOLE), b"\0"),
    "zeroed header": WHOLE[:CUT] + bytes(512) + WHOLE[CUT + 512 :],
    "two tars joined by cat": WHOLE + WHOLE,
    "gzip of a cut tar, with no end": gzip.compress(WHOLE[:CUT])[:-8],
    "gzip of a whole tar, with no end": gzip.compress(WHOLE)[:-8],
    "gzip with a flipped byte": gzip_with_a_flipped_byte(),
    "error page": b"<html>Not found</html>",
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_shard_is_named_wherever_it_comes_from(damage, template):
    write_file("a.tar", DAMAGED[damage])
    with serving() as server:
        for shard in ("a.tar", "pipe:cat a.tar", f"{server.url}/a.tar"):
            with pytest.raises(RuntimeError, match="Cannot read shard a.tar: "):
                labels(template, shard)


def test_a_download_that_breaks_off_is_an_error(template):
    write_file("a.tar", WHOLE)
    with (
        serving(lambda request: request.send_file(max_bytes=CUT)) as server,
        pytest.raises(RuntimeError, match="Cannot read shard a.tar: "),
    ):
        labels(template, f"{server.url}/a.tar")


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_a_whole_shard_is_accepted_with_any_amount_of_padding(compress, template):
    for blocks in range(20):  # A tar is padded to a multiple of 20 blocks.
        write_file("a.tar", compress(tar_bytes([("0.cls", b"7"), ("0.bin", bytes(512 * blocks))])))
        assert labels(template, "a.tar") == [7]


def test_a_shard_with_no_padding_is_accepted(template):
    """Go's archive/tar, for example, writes only the two closing blocks."""
    write_file("a.tar", WHOLE[: 100 * 1024] + bytes(1024))
    assert labels(template, "a.tar") == list(range(100))


def png(shade):
    file = io.BytesIO()
    Image.new("L", (4, 4), shade).save(file, "png")
    return file.getvalue()


@pytest.mark.parametrize("options", ["-c", "-cz", "--format=pax -c", "--format=ustar -c"])
def test_a_shard_from_the_tar_command_is_accepted(options, template):
    """It has nested folders, a long path, and the hidden files that macOS adds."""
    members = []
    for label, folder in enumerate(["./cats", "./dogs/v1.2", f"./{'long' * 20}/{'path' * 15}"]):
        files = {
            ".DS_Store": b"macOS",
            "._1.cls": b"macOS",
            "1.cls": str(label),
            "._1.PNG": b"macOS",
            "1.PNG": png(51 * label),
        }
        members.append(folder)
        for name, data in files.items():
            write_file(f"{folder}/{name}", data)
            members.append(f"{folder}/{name}")
    subprocess.run(["tar", *options.split(), "-f", "a.tar", "--no-recursion", *members], check=True)
    with tarfile.open("a.tar") as tar:
        assert any(member.isdir() for member in tar)
    samples = [template.load_sample(sample, False) for sample in template.read_shards(["a.tar"])]
    decoded = [(round(255 * image.mean().item()), label) for image, label in samples]
    assert decoded == [(0, 0), (51, 1), (102, 2)]


@pytest.mark.parametrize("make_link", [os.link, os.symlink])
def test_a_link_in_a_shard_is_an_error(make_link, template):
    write_file("1.cls", "1")
    make_link("1.cls", "2.cls")
    subprocess.run(["tar", "-cf", "a.tar", "1.cls", "2.cls"], check=True)
    with pytest.raises(RuntimeError, match="Cannot read shard a.tar: 2.cls is a link"):
        labels(template, "a.tar")


@pytest.mark.parametrize(
    "files",
    [
        {"png": png(0)[:45], "cls": b"1"},
        {"png": png(0), "cls": b"cat"},
        {"png": png(0)},
        {"cls": b"1"},
    ],
    ids=["cut image", "bad label", "no label", "no image"],
)
def test_a_damaged_sample_is_named_with_its_shard(files, template):
    write_file("a.tar", tar_bytes((f"cats/17.{name}", data) for name, data in files.items()))
    (sample,) = template.read_shards(["a.tar"])
    with pytest.raises(RuntimeError, match="Cannot decode sample cats/17 of a.tar: "):
        template.load_sample(sample, training=True)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_asked_again(status, template, waits):
    write_file("a.tar", WHOLE)

    def respond(request):
        request.reply(status) if request.attempt < 3 else request.send_file()

    with serving(respond) as server:
        assert labels(template, f"{server.url}/a.tar") == list(range(100))
    assert waits == [1, 2]


@pytest.mark.parametrize(
    "headers, seconds",
    [
        ({"Retry_After": 40}, 40),
        ({"RateLimit": '"resolvers";r=0;t=55'}, 55),
        ({"RateLimit": '"resolvers";r=9;t=55'}, 1),
        ({"Retry_After": 86400}, 300),
    ],
)
def test_it_waits_as_long_as_the_server_asks(headers, seconds, template, waits):
    write_file("a.tar", WHOLE)

    def respond(request):
        request.reply(429, **headers) if request.attempt == 1 else request.send_file()

    with serving(respond) as server:
        assert labels(template, f"{server.url}/a.tar") == list(range(100))
    assert waits == [seconds]


@pytest.mark.parametrize("status, attempts", [(403, 1), (404, 1), (503, 5)])
def test_a_lasting_http_error_names_the_shard(status, attempts, template, waits):
    with (
        serving(lambda request: request.reply(status)) as server,
        pytest.raises(RuntimeError, match=f"Cannot read shard a.tar: HTTP Error {status}"),
    ):
        labels(template, f"{server.url}/a.tar")
    assert len(server.requests) == attempts


def test_a_token_reaches_the_server_but_a_password_follows_no_redirect(template):
    write_file("a.tar", WHOLE)
    with (
        serving() as mirror,
        serving(lambda request: request.reply(302, Location=f"{mirror.url}/a.tar")) as server,
    ):
        url = server.url.replace("//", f"//me:{SECRET}%40@")
        assert labels(template, f"{url}/a.tar?token={SECRET}") == list(range(100))
    credentials = base64.b64encode(f"me:{SECRET}@".encode()).decode()
    assert server.header_values("Authorization") == {f"Basic {credentials}"}
    assert server.requests[0].path == f"/a.tar?token={SECRET}"
    assert mirror.header_values("Authorization") == {None}


WITH_TOKENS = {
    "query": "http://{host}/a.tar?token={secret}",
    "query that looks like a shard": "http://{host}/a.tar?token={secret}.tar",
    "query with a space": "http://{host}/a.tar?token={secret} 1",
    "query with an open brace": "http://{host}/a.tar?token={secret}{{",
    "password": "http://me:{secret}@{host}/a.tar",
    "folder": "http://{host}/{secret}/a.tar",
    "folder with a space": "http://{host}/{secret} 1/a.tar",
    "unknown scheme": "s3://me:{secret}@{host}/a.tar",
    "no scheme": "{host}/a.tar?token={secret}",
    "pipe": "pipe:TOKEN={secret} cat a.tar",
}
FAILURES = {
    "damaged shard": lambda request: request.reply(200, WHOLE[:100]),
    "damaged sample": lambda request: request.reply(200, WHOLE),  # Its samples have no image.
    "forbidden": lambda request: request.reply(403),
    "no answer": lambda request: None,
    "redirect loop": lambda request: request.reply(302, Location=request.path),
}


@pytest.mark.parametrize("location", WITH_TOKENS)
def test_no_error_shows_a_token(location, template, waits, capfd):
    for failure, respond in FAILURES.items():
        write_file("a.tar", WHOLE if failure == "damaged sample" else WHOLE[:100])
        with serving(respond) as server, pytest.raises((RuntimeError, SystemExit)) as caught:
            host = server.url.removeprefix("http://")
            flags = ["--shards", WITH_TOKENS[location].format(host=host, secret=SECRET)]
            args = template.parse_args(flags)
            shards, _ = template.find_shards(args)
            template.probe_samples(shards, args)
        shown = [*traceback.format_exception(caught.value), *capfd.readouterr()]
        assert SECRET not in "".join(shown), failure


def test_a_pattern_that_the_shell_has_expanded_shows_no_token(template, capsys):
    urls = [f"http://127.0.0.1/{number}.tar?token={SECRET}" for number in range(3)]
    with pytest.raises(SystemExit):
        template.parse_args(["--shards", *urls])
    errors = capsys.readouterr().err
    assert "Is the pattern quoted?" in errors and SECRET not in errors
