"""Shards written by other programs: counts, splits, damaged tars and size limits."""

import bz2
import gzip
import io
import json
import lzma
import os
import random
import re
import tarfile

import pytest
from braceexpand import braceexpand
from PIL import Image

from ddp_tutorial import UsageError, stream_shards
from ddp_tutorial.data.shards.locations import Location
from ddp_tutorial.data.shards.patterns import count_names
from support.shards import serving, streamed_labels, tar_bytes, tar_of_labels, write_file


@pytest.fixture(params=["local", "http"])
def root(request):
    """The prefix of each path: nothing for local files, or a server's URL."""
    with serving() as server:
        yield f"{server.url}/" if request.param == "http" else ""


def red_image(kind):
    file = io.BytesIO()
    Image.new("RGB", (4, 4), (255, 0, 0)).save(file, kind, lossless=True)
    return file.getvalue()


def test_any_image_format_is_decoded_but_two_images_in_a_sample_are_rejected():
    kinds = {"webp": "webp", "BMP": "bmp", "tif": "tiff", "gif": "gif", "ppm": "ppm"}
    members = []
    for suffix, kind in kinds.items():
        members += [
            (f"{kind}.{suffix}", red_image(kind)),
            (f"{kind}.json", b"{}"),
            (f"{kind}.cls", b"3"),
        ]
    write_file("a.tar", tar_bytes(members))
    ((images, labels),) = stream_shards("a.tar", global_batch_size=5)
    assert images.mean((2, 3)).tolist() == [[1, 0, 0]] * 5 and labels.tolist() == [3] * 5
    write_file(
        "a.tar",
        tar_bytes([("0.webp", red_image("webp")), ("0.tif", red_image("tiff")), ("0.cls", b"3")]),
    )
    with pytest.raises(UsageError, match="has webp, tif, cls .*one image"):
        list(stream_shards("a.tar", global_batch_size=1))


def write_timm_dataset(**splits):
    """Write a dataset in timm's layout, with three samples per shard and consecutive labels."""
    info = {}
    first = 0
    for split, names in splits.items():
        lengths = [3] * len(names)
        info[split] = {"filenames": names, "shard_lengths": lengths, "num_samples": sum(lengths)}
        for name in names:
            write_file(f"s/{name}", tar_of_labels(range(first, first + 3)))
            first += 3
    write_file("s/_info.json", json.dumps({"name": "set", "splits": info}))


def suggested_patterns(folder, **options):
    with pytest.raises(UsageError, match="mixes splits") as caught:
        streamed_labels(folder, **options)
    return re.findall("'(.*?)'", str(caught.value))


def test_counts_and_splits_are_read_from_timm_info(root):
    write_timm_dataset(train=["a-00.tar", "a-01.tar"], validation=["b-0.tar"])
    train, validation = suggested_patterns(f"{root}s/")
    assert train == f"{root}s/a-{{00..01}}.tar"
    assert (
        streamed_labels(train)
        == streamed_labels(train, index=f"{root}s/_info.json")
        == list(range(6))
    )
    assert streamed_labels(validation) == [6, 7, 8]
    write_file("s/b-0.tar", tar_of_labels(range(4)))
    with pytest.raises(UsageError, match="b-0.tar has more than 3"):
        streamed_labels(validation)


def test_a_whole_split_may_be_missing_but_not_part_of_one(cli):
    write_timm_dataset(train=["a-0.tar", "a-1.tar"], validation=["b-0.tar"])
    os.remove("s/b-0.tar")
    assert streamed_labels("s") == list(range(6))
    os.remove("s/a-1.tar")
    with pytest.raises(UsageError, match="a-1.tar is missing.*ddp-tutorial index"):
        streamed_labels("s")
    cli("index", "s")
    assert streamed_labels("s") == [0, 1, 2]


def test_counts_are_read_from_img2dataset_successes(root):
    for number, samples in enumerate([range(4), [], range(4, 6)]):
        write_file(f"s/0000{number}.tar", tar_of_labels(samples))
        write_file(
            f"s/0000{number}_stats.json", json.dumps({"count": 9, "successes": len(samples)})
        )
    assert streamed_labels(f"{root}s/{{00000..00002}}.tar") == list(range(6))
    write_file("s/00002.tar", tar_of_labels([4]))
    with pytest.raises(UsageError, match="00002.tar has fewer than 2"):
        streamed_labels(f"{root}s/{{00000..00002}}.tar")


@pytest.mark.parametrize("text", ["", "[]", '{"splits": ["train"]}', '{"splits": {"train": {}}}'])
def test_unrelated_json_files_with_the_same_names_are_ignored(text):
    write_file("s/0.tar", tar_of_labels(range(3)))
    for name in ("_info.json", "info.json", "0_stats.json"):
        write_file(f"s/{name}", text)
    assert streamed_labels("s") == [0, 1, 2]


@pytest.mark.parametrize(
    "splits",
    [
        ["x-train-{0008..0011}.tar", "x-validation-{0..1}.tar"],
        ["test_{8..10}.tar", "train_{0,2,5}.tar", "val.tar"],
        ["Train2017-{00..01}-of-02.tar", "Val2017-00-of-01.tar"],
        ["shard-{0..1}.tar", "test-0.tar"],
    ],
)
def test_mixed_splits_are_detected_by_name_with_or_without_an_index(cli, splits):
    for pattern in splits:
        for name in braceexpand(pattern):
            write_file(f"s/{name}", tar_of_labels([1]))
    expected = [f"s/{pattern}" for pattern in splits]
    assert suggested_patterns("s") == suggested_patterns("s", resample_steps=1) == expected
    assert cli("index", "s")[0] == 0
    assert suggested_patterns("s") == expected
    assert len(streamed_labels(expected)) == len(os.listdir("s")) - 1


def test_a_split_name_inside_a_longer_word_is_ignored():
    for number, name in enumerate(["latest-0", "interval-0", "train-0"]):
        write_file(f"s/{name}.tar", tar_of_labels([number]))
    assert streamed_labels("s") == [0, 1, 2]


INTACT = tar_of_labels(range(100))
NOT_ADJACENT = tar_bytes((f"{n}.{kind}", b"1") for kind in ("cls", "txt") for n in range(6))
COMPRESSORS = [bytes, gzip.compress, bz2.compress, lzma.compress]
DAMAGE = {
    "zeroed tail": (INTACT[:51200].ljust(len(INTACT), b"\0"), "more zeros from byte 51200"),
    "zeroed inside a file": (INTACT[:51800].ljust(len(INTACT), b"\0"), "more zeros"),
    "all zeros": (bytes(len(INTACT)), "more zeros from byte 0"),
    "one zeroed header": (INTACT[:2048] + bytes(512) + INTACT[2560:], "zeros at byte 2048"),
    "long hole": (INTACT[:2048] + bytes(30720) + INTACT[32768:], "more zeros from byte 2048"),
    "concatenated": (INTACT + INTACT, "concatenated"),
    "concatenated after the longest_padding padding": (
        tar_of_labels(range(9)) + INTACT,
        "concatenated",
    ),
    "files not adjacent": (NOT_ADJACENT, "sample 0 are not next to each other"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_reported_with_any_compression(cli, root, damage):
    data, message = DAMAGE[damage]
    for compress in COMPRESSORS:
        write_file("a.tar", compress(data))
        code, _, error = cli("index", f"{root}a.tar", "-o", "index.json")
        assert code == 2 and re.search(f"a.tar.*{message}", error)


def test_intact_tars_are_read_with_any_padding_and_compression(cli, root):
    with_empty_file = tar_bytes([("0.cls", b"0"), ("empty", b"")])
    every_padding = [tar_of_labels(range(n)) for n in range(11)] + [INTACT[: 102 * 1024 - 1024]]
    longest_padding = tar_bytes([("empty", b""), *((f"{n}.cls", b"1") for n in range(9))])
    multi_member_gzip = gzip.compress(INTACT[:5000]) + gzip.compress(INTACT[5000:])
    files = [
        with_empty_file,
        *every_padding,
        longest_padding,
        multi_member_gzip,
        *(compress(INTACT) for compress in COMPRESSORS),
    ]
    for data, count in zip(files, [1, *range(11), 100, 9, *[100] * 5], strict=True):
        write_file("a.tar", data)
        assert f"Counted {count} " in cli("index", f"{root}a.tar", "-o", "index.json")[1]


def test_a_damaged_compressed_stream_is_reported(cli, root):
    compressed = gzip.compress(INTACT, compresslevel=0)
    relabelled = compressed.replace(b"\x0042\x00", b"\x0043\x00", 1)
    for data in (
        compressed + compressed,
        compressed[:-4],
        relabelled,
        lzma.compress(INTACT)[:-40] + bytes(40),
    ):
        write_file("a.tgz", data)
        assert "Cannot read the shard" in cli("index", f"{root}a.tgz", "-o", "index.json")[2]


def test_files_that_are_not_adjacent_are_reported_while_streaming(root):
    write_file("0.tar", NOT_ADJACENT)
    write_file("0_stats.json", '{"successes": 6}')
    with pytest.raises(UsageError, match="0.tar.*not next to each other"):
        streamed_labels(f"{root}0.tar")


def test_a_key_may_repeat_as_a_complete_sample():
    write_file("a.tar", tar_of_labels([0, 1, 0]))
    assert streamed_labels("a.tar") == [0, 0, 1]


def test_count_names_agrees_with_braceexpand():
    rng = random.Random(0)

    def pattern(depth):
        parts = ["a", ",", "{3..11}", "{05..-2..3}", "{a..d}", "{1..2..0}", "{x}", "{}"]
        if depth:
            parts += ["{" + ",".join(pattern(depth - 1) for _ in range(n)) + "}" for n in (1, 2)]
        return "".join(rng.choices(parts, k=2))

    for text in (pattern(2) for _ in range(200)):
        assert count_names(Location(text, {})) == len(list(braceexpand(text, escape=False))), text


@pytest.mark.parametrize(
    "pattern", ["{99999999999..0}", "{0..9999}{0..9999}", "{a,{0..99999}-{0..99999}}", "{a,b}" * 40]
)
def test_a_huge_pattern_is_rejected_without_expanding_it(pattern):
    with pytest.raises(UsageError, match="more than 1000000 shards"):
        streamed_labels(f"{pattern}.tar")


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
@pytest.mark.parametrize("tar_format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_huge_member_is_rejected_before_it_is_read(kind, tar_format):
    header = tarfile.TarInfo("0.bin")
    header.type, header.size = kind, 1 << (40 if kind == tarfile.REGTYPE else 32)
    write_file("a.tar", header.tobuf(tar_format))
    with pytest.raises(UsageError, match="a.tar.*the limit is 1 GiB"):
        streamed_labels("a.tar")


@pytest.mark.parametrize(
    "name, limit",
    [
        ("0.tar", "10752"),
        ("index.json", "128 MiB"),
        pytest.param("_info.json", "128 MiB", marks=pytest.mark.slow),
    ],
)
def test_a_huge_file_is_rejected_with_the_limit(name, limit):
    write_file("s/0.tar", tar_of_labels([0]))
    write_file(f"s/{name}", b"")
    os.truncate(f"s/{name}", 4 << 30)
    with pytest.raises(UsageError, match=f"{name}.*{limit}"):
        streamed_labels("s")


def test_an_absurd_count_is_rejected():
    write_file("0.tar", tar_of_labels([0]))
    write_file("0_stats.json", json.dumps({"successes": 10**400}))
    with pytest.raises(UsageError, match="steps per epoch, the limit"):
        streamed_labels("0.tar")
