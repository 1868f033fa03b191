"""How train_lm.py turns a text into tokens, windows and batches. No test here starts a rank."""

import gzip
import itertools
import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support.templates import LM, imported, packed_bytes, paragraphs

DOCUMENTS = paragraphs()
TEXT = "\n\n".join(DOCUMENTS)
JSONL = "".join(json.dumps({"id": 7, "text": document}) + "\n" for document in DOCUMENTS)


@pytest.fixture
def lm():
    module = imported(LM)
    become_rank(module, 0, world_size=1)
    return module


def become_rank(lm, rank, world_size):
    lm.dist = SimpleNamespace(get_rank=lambda: rank, get_world_size=lambda: world_size)


def parse(lm, *flags):
    return lm.parse_args(["--out", "out", *map(str, flags)])


def load_tokens(lm, name="text.txt"):
    tokens, _, _ = lm.load_tokens(parse(lm, "--text", name))
    return tokens.long().tolist()


def tokens_of(lm, contents, name="text.txt"):
    Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return load_tokens(lm, name)


def test_documents_are_packed_with_one_boundary_token_between_them(lm, capsys):
    assert tokens_of(lm, "ab\n c\n\né\n") == [0, 97, 98, 10, 32, 99, 0, 195, 169, 0]
    output = capsys.readouterr().out
    assert "Found 2 documents and 10 tokens in text.txt" in output
    assert "Blank lines separate documents" in output


SAVED_FORMS = {
    "crlf.txt": TEXT.replace("\n", "\r\n"),
    "bom.txt": "\ufeff" + TEXT,
    "blank-lines.txt": "\n\n" + TEXT.replace("\n\n", "\n \t\n\n") + "\n\n ",
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", '\n\n{"text": " "}\n').rstrip(),
    "jsonl-with-another-suffix.txt": JSONL,
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_the_way_a_text_was_saved_does_not_change_its_tokens(lm, name, capsys):
    assert tokens_of(lm, SAVED_FORMS[name], name) == packed_bytes(DOCUMENTS)
    output = capsys.readouterr().out
    assert f"Found {len(DOCUMENTS)} documents" in output
    assert ("Each line of this JSONL file is a document" in output) == ("jsonl" in name)


def test_a_jsonl_document_keeps_its_blank_lines_and_unicode_line_separators(lm):
    document = "one\n\ntwo\u2028three\x85four"
    line = json.dumps({"text": document}, ensure_ascii=False)
    assert tokens_of(lm, line, "text.jsonl") == packed_bytes([document])


def test_one_document_a_line_is_reported_as_one_document_with_advice(lm, capsys):
    assert tokens_of(lm, "one\ntwo\nthree\n") == packed_bytes(["one\ntwo\nthree"])
    output = capsys.readouterr().out
    assert "Found 1 document " in output and "put a blank line after each" in output


@pytest.mark.parametrize("piece_size", [3, 4, 7, 16])
def test_reading_in_pieces_equals_splitting_the_whole_text(lm, piece_size):
    lm.PIECE_SIZE = piece_size
    rng = random.Random(piece_size)
    fragments = ["a", "é", "数 ", " b", "long" * 5, "\n", "\r\n", "\n\n", "\n\t\n"]
    for _ in range(100):
        text = "".join(rng.choices(fragments, k=rng.randint(1, 30))) + rng.choice(["z", "z\n"])
        lines = text.replace("\r\n", "\n").split("\n")
        runs = itertools.groupby(lines, key=lambda line: bool(line.strip()))
        documents = ["\n".join(run) for has_text, run in runs if has_text]
        shutil.rmtree("out", ignore_errors=True)
        assert tokens_of(lm, text) == packed_bytes(documents), repr(text)
        info = json.loads(Path("out/tokens.json").read_text())
        assert info["documents"] == len(documents), repr(text)


def test_a_text_without_line_breaks_is_still_read_in_pieces(lm):
    lm.PIECE_SIZE = 100
    Path("text.txt").write_text("word " * 1000)
    assert max(len(piece) for piece, _ in lm.read_pieces(Path("text.txt"))) <= 200


@pytest.mark.parametrize(
    "line",
    ['{"text": "cut', '{"body": "a"}', '{"text": null}', '["a"]', "plain", '{"text": "\\ud83d"}'],
)
def test_a_bad_jsonl_line_is_named_and_leaves_no_tokens(lm, line):
    with pytest.raises(SystemExit, match="line 3 of text.jsonl"):
        tokens_of(lm, f'{{"text": "a"}}\n\n{line}\n{{"text": "b"}}\n', "text.jsonl")
    assert not list(Path("out").glob("tokens*"))


UNUSABLE_TEXTS = {
    "empty": (b"", "is empty. Give --text a file with some text"),
    "blank": (b"\xef\xbb\xbf \r\n\r\n", "is empty"),
    "utf-16": (TEXT.encode("utf-16"), "as UTF-8"),
    "utf-16 without a BOM": ("text".encode("utf-16-le"), "as UTF-8"),
    "latin-1": ("un été".encode("latin-1"), "as UTF-8"),
    "gzip": (gzip.compress(TEXT.encode(), mtime=0), "Decompress it"),
    "a JSON array": (json.dumps([{"text": "a"}], indent=2).encode(), "Each line of a JSONL file"),
}


@pytest.mark.parametrize("kind", UNUSABLE_TEXTS)
def test_an_unusable_text_is_refused_with_advice(lm, kind):
    contents, advice = UNUSABLE_TEXTS[kind]
    with pytest.raises(SystemExit, match=f"text.txt.*{advice}"):
        tokens_of(lm, contents)


@pytest.mark.parametrize("name", ["missing.txt", "."])
def test_a_text_that_is_not_a_file_is_refused(lm, name):
    with pytest.raises(SystemExit, match="is not a readable file"):
        load_tokens(lm, name)


def test_a_text_whose_tokens_do_not_fit_on_the_disk_is_refused_before_tokenizing(lm, capsys):
    free = int(1.5 * len(TEXT.encode()))
    lm.shutil = SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=free))
    lm.VOCAB_SIZE = 1000  # Each token takes two bytes.
    with pytest.raises(SystemExit, match="text.txt need about .* Put --out on a larger disk"):
        tokens_of(lm, TEXT)
    assert "Tokenizing" not in capsys.readouterr().out and not list(Path("out").glob("tokens*"))
    lm.VOCAB_SIZE = 256
    assert load_tokens(lm) == packed_bytes(DOCUMENTS)


def test_a_restart_does_not_tokenize_again_even_with_a_copy_of_the_text(lm, capsys):
    first = tokens_of(lm, TEXT)
    assert "Tokenizing" in capsys.readouterr().out
    lm.read_pieces = None
    assert load_tokens(lm) == first
    assert tokens_of(lm, TEXT, "copy.txt") == first
    assert f"Found {len(DOCUMENTS)} documents" in capsys.readouterr().out


def test_an_edited_text_of_the_same_size_is_tokenized_again(lm):
    tokens_of(lm, "first")
    Path("text.txt").write_text("other")
    os.utime("text.txt", (1, 1))  # Both writes could fall within one tick of the clock.
    assert load_tokens(lm) == packed_bytes(["other"])


def test_another_tokenizer_tokenizes_again(lm):
    tokens_of(lm, "text")
    lm.build_tokenizer = lambda: (lambda text: text.upper().encode(), None, 0)
    assert load_tokens(lm) == packed_bytes(["TEXT"])


def test_damaged_tokens_are_refused_with_advice_that_works(lm):
    tokens_of(lm, TEXT)
    path = Path("out/tokens.bin")
    path.write_bytes(path.read_bytes().replace(b"sum", b"mus", 1))
    with pytest.raises(SystemExit, match="tokens.bin is damaged. Delete it"):
        load_tokens(lm)
    path.unlink()
    assert load_tokens(lm) == packed_bytes(DOCUMENTS)
    os.truncate("out/tokens.json", 20)
    assert load_tokens(lm) == packed_bytes(DOCUMENTS)


@pytest.mark.parametrize("vocab_size, size", [(256, 1), (257, 2), (2**16, 2), (2**16 + 1, 4)])
def test_the_highest_token_survives_in_the_smallest_type(lm, vocab_size, size):
    highest = vocab_size - 1
    lm.VOCAB_SIZE = vocab_size
    lm.build_tokenizer = lambda: (lambda text: [highest] * len(text), None, 5)
    Path("text.txt").write_text("ab")
    tokens, _, _ = lm.load_tokens(parse(lm, "--text", "text.txt"))
    inputs, targets = lm.TokenWindows(tokens, context=3)[0]
    assert (inputs.tolist(), targets.tolist()) == ([5, highest, highest], [highest, highest, 5])
    assert Path("out/tokens.bin").stat().st_size == 4 * size


def test_a_token_outside_the_vocabulary_is_refused(lm):
    lm.VOCAB_SIZE = 128
    with pytest.raises(SystemExit, match="Raise VOCAB_SIZE"):
        tokens_of(lm, "é")


@pytest.mark.parametrize("count, context", [(15, 7), (1000, 1), (1000, 7), (1009, 64)])
def test_windows_are_full_and_consecutive_and_the_test_set_shares_no_token(lm, count, context):
    args = parse(lm, "--context", context, "--batch-size", 1)
    train_set, test_set = lm.split_tokens(torch.arange(count + 1), args)
    seen = []
    for windows in (train_set, test_set):
        inputs, targets = map(torch.stack, zip(*windows))
        assert inputs.shape == (len(windows), context) and targets.equal(inputs + 1)
        assert (inputs.flatten().diff() == 1).all()
        seen.append(range(inputs.min(), targets.max() + 1))
    trained, held_out = seen
    assert (trained[0], held_out[-1]) == (0, count)
    assert 1 <= held_out[0] - trained[-1] <= context
    assert len(held_out) <= max(count // 20, context) + 1


def test_the_test_set_of_a_long_text_is_limited(lm):
    _, test_set = lm.split_tokens(torch.zeros(1).expand(10**9), parse(lm, "--context", 1000))
    assert len(test_set) * 1000 == lm.MAX_TEST_TOKENS


def test_a_short_text_is_refused_with_advice_that_works(lm):
    with pytest.raises(SystemExit, match="100 tokens are too few.* lower --context, --batch-size"):
        lm.split_tokens(torch.arange(100), parse(lm))
    train_set, test_set = lm.split_tokens(torch.arange(100), parse(lm, "--context", 4))
    assert len(train_set) >= 16 and len(test_set) >= 1


def global_batches(lm, ranks, *flags, first_step=0):
    """The windows of each step, out of 50 windows, in the order of their places in the batch."""
    per_rank = []
    for rank in range(ranks):
        become_rank(lm, rank, ranks)
        per_rank.append(list(lm.StepSampler(50, first_step, parse(lm, "--steps", 25, *flags))))
    return [list(itertools.chain(*zip(*shares, strict=True))) for shares in zip(*per_rank)]


def test_each_epoch_has_every_window_once_in_a_new_order(lm):
    indices = sum(global_batches(lm, 3, "--batch-size", 2), [])
    epochs = [tuple(indices[start : start + 50]) for start in (0, 50, 100)]
    assert all(sorted(epoch) == list(range(50)) for epoch in epochs)
    assert len(set(epochs)) == 3


def test_a_global_batch_depends_only_on_the_seed_and_the_step(lm):
    batches = global_batches(lm, 1, "--batch-size", 12)
    assert global_batches(lm, 3, "--batch-size", 2, "--accumulate", 2) == batches
    assert global_batches(lm, 2, "--batch-size", 6, first_step=9) == batches[9:]
    assert global_batches(lm, 1, "--batch-size", 12, "--seed", 1) != batches


def permutation(lm, size, seed):
    return [lm.shuffled_index(index, size, seed) for index in range(size)]


def test_the_shuffle_is_a_permutation_of_any_size(lm):
    for size in [*range(1, 70), 255, 256, 257]:
        for seed in (0, -5, 2**61):
            assert sorted(permutation(lm, size, seed)) == list(range(size)), (size, seed)


@pytest.mark.parametrize("size", [1000, 2047, 2048])
def test_the_shuffle_is_well_mixed(lm, size):
    """The limits are far from a random permutation's figures, and a rotation or stride fails."""
    for epoch in range(5):
        order = torch.tensor(permutation(lm, size, hash((0, epoch))))
        following = torch.tensor(permutation(lm, size, hash((0, epoch + 1))))
        rows = torch.stack([order, order.roll(1), torch.arange(size), following]).double()
        assert rows.corrcoef()[0, 1:].abs().max() < 0.25
        gaps = Counter((order.diff() % size).tolist())
        assert len(gaps) > size / 3 and max(gaps.values()) < size / 20
        # With two ranks, rank 0 gets every second place, and must not get every second window.
        assert 0.35 < (order[::2] % 2).double().mean() < 0.65


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--width 16 --heads 3", "--width 16 must be a multiple of --heads 3"),
        ("--accumulate 0", "0 is not a positive integer"),
        ("--eval-every 0", "0 is not a positive integer"),
    ],
)
def test_invalid_sizes_are_refused(lm, flags, message, capsys):
    with pytest.raises(SystemExit):
        parse(lm, *flags.split())
    assert message in capsys.readouterr().err
