"""train_lm.py, on texts that are not ours."""

import os
import random
import re
import runpy
import signal
from pathlib import Path

import pytest
import torch

from ddp_tutorial import RankError, launch
from ddp_tutorial.launching.shell import run
from support import ROOT, load
from support.templates import (
    GPT_WITH_DROPOUT,
    TEMPLATES,
    TINY_GPT,
    assert_same_model,
    edited,
    kill_rank_1_once,
    on_warm_ranks,
    two_restarting_nodes,
)

SCRIPT = TEMPLATES / "train_lm.py"
IN_FLOAT64 = "\ntorch.set_default_dtype(torch.float64)\n"


def paragraphs(count=300):
    chance = random.Random(0)
    words = ["été", "rank", "графика", "sum", "数", "of", "  indented\nline"]
    return [" ".join(chance.choices(words, k=chance.randint(1, 20))) for _ in range(count)]


@pytest.fixture
def book():
    Path("mon livre.txt").write_text("\n\n".join(paragraphs()), encoding="utf-8")
    return ("--text", "mon livre.txt", *TINY_GPT, "--steps", 8)


def documents_in(contents, context=32):
    Path("text.txt").write_bytes(contents)
    script = runpy.run_path(str(SCRIPT))
    args = script["parse_args"](["--text", "text.txt", "--context", str(context)])
    return script["build_data"](args)


def refusal(*flags, script=SCRIPT):
    with pytest.raises(RankError) as caught:
        on_warm_ranks(script, *flags)
    return caught.value.summary


@pytest.mark.parametrize("context", [1, 7, 1000])
def test_every_token_is_a_target_exactly_once(context):
    train_set, test_set = documents_in("\n\n".join(paragraphs()).encode(), context)
    targets = [token for document in train_set + test_set for token in document[1:]]
    assert sorted(targets) == sorted("".join(f"{text}\0" for text in paragraphs()).encode())
    assert {len(document) for document in train_set} <= set(range(2, context + 2))
    assert not set(train_set) & set(test_set)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: ("\n\n" + text.replace("\n\n", "\n \t\n\n") + "\n").encode(),
    ],
    ids=["windows", "untidy"],
)
def test_a_text_as_people_save_it(saved):
    text = "\n\n".join(paragraphs())
    assert documents_in(saved(text)) == documents_in(text.encode())


@pytest.mark.parametrize(
    "contents, message",
    [
        (None, "No such file"),
        ("text".encode("utf-16"), "Give a text file in UTF-8"),
        (b"", "0 documents do not fill one step"),
        (b"one line", "do not fill one step"),
    ],
)
def test_a_text_that_will_not_do(contents, message):
    if contents is not None:
        Path("bad.txt").write_bytes(contents)
    assert message in refusal("--text", "bad.txt")


def test_sizes_that_will_not_do(book, capsys):
    assert "16 cannot be shared by 3 heads" in refusal(*book, "--heads", 3)
    for flag in ("--accumulate", "--batch-size", "--save-every"):
        refusal(*book, flag, 0)
        assert f"{flag} must be 1 or more" in capsys.readouterr().out


def test_any_split_of_the_global_batch_is_one_plain_loop(book, capsys):
    script = edited("train_lm.py", data=IN_FLOAT64)
    for ranks, batch, pieces in ((1, 12, 1), (2, 6, 1), (3, 2, 2)):
        split = ("--batch-size", batch, "--accumulate", pieces)
        on_warm_ranks(script, *book, *split, "--out", ranks, ranks=ranks)
        assert_same_model(ranks, 1, atol=1e-5)
    assert len(set(re.findall("Test loss.*", capsys.readouterr().out))) == 1

    def plain_loop():
        """No padding, no DDP and no scaler."""
        lm = runpy.run_path(script)
        torch.distributed.init_process_group("gloo")
        args = lm["parse_args"]([*map(str, book), "--batch-size", "12"])
        torch.manual_seed(0)
        model, optimizer, _ = lm["build_parts"](args, torch.device("cpu")).values()
        for step, documents in zip(range(8), lm["my_batches"](lm["build_data"](args)[0], args)):
            rows = [torch.tensor(document) for document in documents]
            scores = torch.cat([model(row[None, :-1])[0] for row in rows])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, torch.cat([r[1:] for r in rows])).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            for group in optimizer.param_groups:
                group["lr"] = lm["learning_rate"](step, args)
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(
        launch(plain_loop, nprocs=1)[0], load("1/model.pt"), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_stopped_again_and_again_it_ends_as_an_unbroken_run(book, precision, capsys):
    # Some 30 steps make an epoch, so the stops fall in three of them.
    flags = (*book, "--steps", 70, "--batch-size", 6, "--accumulate", 2, "--precision", precision)
    if precision == "fp16":
        flags = (*flags, "--steps", 25, "--batch-size", 1)
    on_warm_ranks(edited("train_lm.py", GPT_WITH_DROPOUT), *flags, "--out", "calm")
    trouble = f"if (step, rank) == (22, 1): os.kill(os.getpid(), {signal.SIGTERM:d})"
    script = edited("train_lm.py", GPT_WITH_DROPOUT, after_step=trouble)
    for _ in range(3 if precision == "fp32" else 1):
        assert "Stopped by a signal" in refusal(*flags, "--out", "out", script=script)
    on_warm_ranks(script, *flags, "--out", "out")
    assert "Resuming" in capsys.readouterr().out
    assert_same_model("out", "calm")
    assert load("out/snapshot.pt")["scaler"] == load("calm/snapshot.pt")["scaler"]


@pytest.mark.slow
def test_two_nodes_outlive_a_kill_exactly(book):
    on_warm_ranks(edited("train_lm.py", GPT_WITH_DROPOUT), *book, "--out", "calm")
    script = edited("train_lm.py", GPT_WITH_DROPOUT, after_step=kill_rank_1_once(after=5))
    output = run(*two_restarting_nodes(script, *book, "--save-every", 3, "--out", "out"))
    assert "at step 3" in output
    assert_same_model("out", "calm")


def test_another_runs_snapshot_is_refused_and_kept(book):
    on_warm_ranks(SCRIPT, *book)
    before = Path("runs/train_lm/snapshot.pt").read_bytes()
    for change in (("--steps", 9), ("--accumulate", 2), ("--width", 32)):
        assert "Match it, or change --out" in refusal(*book, *change)
    Path("mon livre.txt").write_text("\n\n".join(paragraphs()).replace("sum", "mus"), "utf-8")
    assert "Match it, or change --out" in refusal(*book)
    assert Path("runs/train_lm/snapshot.pt").read_bytes() == before


@pytest.mark.parametrize("change", ["--text other.txt", "--save-every 3", "--lr 0.1"])
def test_ranks_with_different_texts_or_flags_are_refused(book, change):
    Path("other.txt").write_text("\n\n".join(paragraphs(299)), encoding="utf-8")

    def train():
        other = change.split() if os.environ["RANK"] == "1" else []
        runpy.run_path(str(SCRIPT))["main"]([*map(str, book), *other])

    with pytest.raises(RankError, match="the same text and flags"):
        launch(train)


def test_a_gradient_that_is_not_finite_ends_the_job_and_spares_the_snapshot(book):
    trouble = "if step == 5: optimizer.param_groups[0]['params'][0].data.fill_(float('nan'))"
    script = edited("train_lm.py", after_step=trouble)
    assert "non-finite" in refusal(*book, "--save-every", 2, script=script)
    assert load("runs/train_lm/snapshot.pt")["step"] == 4


def test_the_swap_in_its_comments_trains_a_hugging_face_model(book, capsys):
    """A tiny GPT-2 of random weights, from a folder, so that no network is needed."""

    def save_model():
        from tokenizers import pre_tokenizers
        from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

        tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
        GPT2Tokenizer({token: n for n, token in enumerate(tokens)}, []).save_pretrained("tiny")
        ends = {"bos_token_id": 256, "eos_token_id": 256}
        config = GPT2Config(vocab_size=257, n_embd=16, n_layer=1, n_head=2, **ends)
        GPT2LMHeadModel(config).save_pretrained("tiny")

    launch(save_model, nprocs=1)
    users_part, _, rest = SCRIPT.read_text().partition("def parse_args")
    users_part = re.sub(r"(?m)^    # ([a-z])", r"    \1", users_part)  # Words begin with a capital.
    swapped = users_part.replace("distilbert/distilgpt2", "tiny") + "def parse_args" + rest
    Path("swapped.py").write_text(swapped)
    for ranks in (1, 2):
        flags = (*book, "--batch-size", 4 // ranks, "--lr", 0.001, "--out", ranks)
        on_warm_ranks("swapped.py", *flags, ranks=ranks)
    assert "transformer.wte.weight" in load("2/model.pt")
    assert_same_model(1, 2, atol=1e-4)


def test_a_snapshot_of_format_1_still_resumes(capsys):
    stored = ROOT / "tests/formats/v1/train_lm"
    Path("out").mkdir()
    Path("out/snapshot.pt").write_bytes((stored / "snapshot.pt").read_bytes())
    on_warm_ranks(SCRIPT, "--text", stored / "text.txt", *TINY_GPT, "--steps", 8, "--out", "out")
    assert "at step 4" in capsys.readouterr().out
    assert_same_model("out", stored, atol=1e-4)
