"""train_lm.py, on texts that a user might supply."""

import os
import random
import re
import runpy
from pathlib import Path

import pytest
import torch

from ddp_tutorial import RankError, launch
from support import ROOT, load
from support.templates import (
    GPT_WITH_DROPOUT,
    TEMPLATES,
    TINY_GPT,
    assert_same_model,
    edited,
    error_on_warm_ranks,
    kill_rank_1_once,
    on_warm_ranks,
    slow,
)

SCRIPT = TEMPLATES / "train_lm.py"
IN_FLOAT64 = "\ntorch.set_default_dtype(torch.float64)\n"


def paragraphs(count=300):
    rng = random.Random(0)
    words = ["été", "rank", "графика", "sum", "数", "of", "  indented\nline"]
    return [" ".join(rng.choices(words, k=rng.randint(1, 20))) for _ in range(count)]


@pytest.fixture
def flags():
    """Write a text file, and return the flags that train a tiny model on it."""
    Path("mon livre.txt").write_text("\n\n".join(paragraphs()), encoding="utf-8")
    return ("--text", "mon livre.txt", *TINY_GPT, "--steps", 8)


def documents_in(contents, context=32):
    Path("text.txt").write_bytes(contents)
    script = runpy.run_path(str(SCRIPT))
    args = script["parse_args"](["--text", "text.txt", "--context", str(context)])
    return script["build_data"](args)


@pytest.mark.parametrize("context", [1, 7, 1000])
def test_every_token_is_a_target_exactly_once(context):
    train_set, test_set = documents_in("\n\n".join(paragraphs()).encode(), context)
    targets = [token for document in train_set + test_set for token in document[1:]]
    assert sorted(targets) == sorted("".join(f"{text}\0" for text in paragraphs()).encode())
    assert {len(document) for document in train_set} <= set(range(2, context + 2))
    assert not set(train_set) & set(test_set)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: ("\n\n" + text.replace("\n\n", "\n \t\n\n") + "\n").encode(),
    ],
    ids=["windows", "whitespace"],
)
def test_line_endings_and_stray_whitespace_do_not_change_the_documents(encode):
    text = "\n\n".join(paragraphs())
    assert documents_in(encode(text)) == documents_in(text.encode())


@pytest.mark.parametrize(
    "contents, message",
    [
        slow(None, "No such file"),
        ("text".encode("utf-16"), "Give a text file in UTF-8"),
        slow(b"", "0 documents do not fill one step"),
        (b"one line", "do not fill one step"),
    ],
)
def test_an_unusable_text_is_rejected(contents, message):
    if contents is not None:
        Path("bad.txt").write_bytes(contents)
    assert message in error_on_warm_ranks(SCRIPT, "--text", "bad.txt")


def test_invalid_sizes_are_rejected(flags, capsys):
    assert "16 cannot be shared by 3 heads" in error_on_warm_ranks(SCRIPT, *flags, "--heads", 3)
    for flag in ("--accumulate", "--batch-size", "--save-every"):
        error_on_warm_ranks(SCRIPT, *flags, flag, 0)
        assert f"{flag} must be 1 or more" in capsys.readouterr().out


def test_any_split_of_the_global_batch_equals_a_plain_loop(flags, capsys):
    script = edited("train_lm.py", data=IN_FLOAT64)
    for ranks, batch_size, micro_batches in ((1, 12, 1), (2, 6, 1), (3, 2, 2)):
        split = ("--batch-size", batch_size, "--accumulate", micro_batches)
        on_warm_ranks(script, *flags, *split, "--out", ranks, ranks=ranks)
        assert_same_model(ranks, 1, atol=1e-5)
    assert len(set(re.findall("Test loss.*", capsys.readouterr().out))) == 1

    def plain_loop():
        """The same training without padding, DDP or a gradient scaler."""
        lm = runpy.run_path(script)
        torch.distributed.init_process_group("gloo")
        args = lm["parse_args"]([*map(str, flags), "--batch-size", "12"])
        torch.manual_seed(0)
        model, optimizer, _ = lm["build_parts"](args, torch.device("cpu")).values()
        for step, documents in zip(range(8), lm["my_batches"](lm["build_data"](args)[0], args)):
            rows = [torch.tensor(document) for document in documents]
            logits = torch.cat([model(row[None, :-1])[0] for row in rows])
            targets = torch.cat([row[1:] for row in rows])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, targets).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            for group in optimizer.param_groups:
                group["lr"] = lm["learning_rate"](step, args)
            optimizer.step()
        return model.state_dict()

    (expected,) = launch(plain_loop, nprocs=1)
    torch.testing.assert_close(load("1/model.pt"), expected, atol=1e-5, rtol=0)


# With a batch size of 6 an epoch has about 30 steps, so the three stops are in different epochs.
@pytest.mark.parametrize(
    "precision, steps, batch_size, stops", [slow("fp32", 70, 6, 3), ("fp16", 25, 1, 1)]
)
def test_a_stopped_run_equals_an_uninterrupted_one(
    flags, precision, steps, batch_size, stops, capsys
):
    flags = (*flags, "--steps", steps, "--batch-size", batch_size)
    flags = (*flags, "--accumulate", 2, "--precision", precision)
    on_warm_ranks(edited("train_lm.py", GPT_WITH_DROPOUT), *flags, "--out", "reference")
    send_signal = "if (step, rank) == (22, 1): os.kill(os.getpid(), signal.SIGTERM)"
    script = edited("train_lm.py", GPT_WITH_DROPOUT, after_step=send_signal)
    for _ in range(stops):
        assert "Stopped by a signal" in error_on_warm_ranks(script, *flags, "--out", "out")
    on_warm_ranks(script, *flags, "--out", "out")
    assert "Resuming" in capsys.readouterr().out
    assert_same_model("out", "reference")
    assert load("out/snapshot.pt")["scaler"] == load("reference/snapshot.pt")["scaler"]


@pytest.mark.slow
def test_a_killed_run_resumes_exactly_from_its_last_snapshot(flags, capsys):
    on_warm_ranks(edited("train_lm.py", GPT_WITH_DROPOUT), *flags, "--out", "reference")
    script = edited("train_lm.py", GPT_WITH_DROPOUT, after_step=kill_rank_1_once(after=5))
    with pytest.raises(RankError, match="SIGKILL"):
        on_warm_ranks(script, *flags, "--save-every", 3, "--out", "out")
    on_warm_ranks(script, *flags, "--save-every", 3, "--out", "out")
    assert "at step 3" in capsys.readouterr().out
    assert_same_model("out", "reference")


@pytest.mark.slow
def test_a_snapshot_from_a_different_run_is_rejected_and_left_unchanged(flags):
    on_warm_ranks(SCRIPT, *flags)
    before = Path("runs/train_lm/snapshot.pt").read_bytes()
    for change in (("--steps", 9), ("--accumulate", 2), ("--width", 32)):
        assert "Match it, or change --out" in error_on_warm_ranks(SCRIPT, *flags, *change)
    Path("mon livre.txt").write_text("\n\n".join(paragraphs()).replace("sum", "mus"), "utf-8")
    assert "Match it, or change --out" in error_on_warm_ranks(SCRIPT, *flags)
    assert Path("runs/train_lm/snapshot.pt").read_bytes() == before


@pytest.mark.parametrize("change", ["--text other.txt", slow("--save-every 3"), slow("--lr 0.1")])
def test_ranks_with_different_texts_or_flags_are_rejected(flags, change):
    Path("other.txt").write_text("\n\n".join(paragraphs(299)), encoding="utf-8")

    def train():
        other = change.split() if os.environ["RANK"] == "1" else []
        runpy.run_path(str(SCRIPT))["main"]([*map(str, flags), *other])

    with pytest.raises(RankError, match="the same text and flags"):
        launch(train)


def test_a_non_finite_gradient_ends_the_job_and_keeps_the_last_snapshot(flags):
    corrupt = "if step == 5: optimizer.param_groups[0]['params'][0].data.fill_(float('nan'))"
    script = edited("train_lm.py", after_step=corrupt)
    assert "non-finite" in error_on_warm_ranks(script, *flags, "--save-every", 2)
    assert load("runs/train_lm/snapshot.pt")["step"] == 4


@pytest.mark.slow
def test_the_commented_lines_swap_in_a_hugging_face_model(flags, capsys):
    """Uses a tiny GPT-2 with random weights, saved in a folder, so that no network is needed."""

    def save_model():
        from tokenizers import pre_tokenizers
        from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

        tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
        GPT2Tokenizer({token: n for n, token in enumerate(tokens)}, []).save_pretrained("tiny")
        special_tokens = {"bos_token_id": 256, "eos_token_id": 256}
        config = GPT2Config(vocab_size=257, n_embd=16, n_layer=1, n_head=2, **special_tokens)
        GPT2LMHeadModel(config).save_pretrained("tiny")

    launch(save_model, nprocs=1)
    users_part, _, rest = SCRIPT.read_text().partition("def parse_args")
    # Uncomment the code. Comments that are prose begin with a capital letter.
    users_part = re.sub(r"(?m)^    # ([a-z])", r"    \1", users_part)
    swapped = users_part.replace("distilbert/distilgpt2", "tiny") + "def parse_args" + rest
    Path("swapped.py").write_text(swapped)
    for ranks in (1, 2):
        extra_flags = ("--batch-size", 4 // ranks, "--lr", 0.001, "--out", ranks)
        on_warm_ranks("swapped.py", *flags, *extra_flags, ranks=ranks)
    assert "transformer.wte.weight" in load("2/model.pt")
    assert_same_model(1, 2, atol=1e-4)


def test_a_snapshot_of_format_1_still_resumes(capsys):
    stored = ROOT / "tests/formats/v1/train_lm"
    Path("out").mkdir()
    Path("out/snapshot.pt").write_bytes((stored / "snapshot.pt").read_bytes())
    on_warm_ranks(SCRIPT, "--text", stored / "text.txt", *TINY_GPT, "--steps", 8, "--out", "out")
    assert "at step 4" in capsys.readouterr().out
    assert_same_model("out", stored, atol=1e-4)
