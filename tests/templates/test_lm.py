"""What train_lm.py trains, logs and generates."""

import json
import os
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from ddp_tutorial import launch
from support import load
from support.templates import (
    LM,
    TEMPLATES,
    edited,
    generated,
    imported,
    logged,
    on_warm_ranks,
    packed_bytes,
    paragraphs,
    tiny_lm_flags,
)

IN_FLOAT64 = "\ntorch.set_default_dtype(torch.float64)\n"


def plain_loop(flags):
    """The same training in one process, with its own packing, test set, schedule and AdamW."""
    torch.set_default_dtype(torch.float64)
    lm = imported(LM)
    torch.manual_seed(0)
    model = lm.build_model(lm.parse_args(list(map(str, flags))))
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    tokens = torch.tensor(packed_bytes(paragraphs()))
    held_out = len(tokens) // 20 // 32 * 32 + 1
    train_windows = tokens[:-held_out].unfold(0, 33, 32)
    count = len(train_windows)
    order = [lm.shuffled_index(n % count, count, hash((0, n // count))) for n in range(8 * 12)]
    assert count < len(order), "The run must reach a second epoch."
    rates = [0.005, 0.01, *(0.0055 + 0.0045 * torch.cos(torch.pi * torch.arange(6) / 6)).tolist()]

    def mean_loss(windows):
        return F.cross_entropy(model(windows[:, :-1]).transpose(1, 2), windows[:, 1:])

    losses = []
    for windows, rate in zip(train_windows[order].split(12), rates):
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        loss = mean_loss(windows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    return model.state_dict(), losses, mean_loss(tokens[-held_out:].unfold(0, 33, 32)).item()


def test_any_split_of_the_global_batch_equals_a_plain_loop():
    """The test set has two windows, so one of three ranks has none to evaluate."""
    flags = tiny_lm_flags()
    ((weights, losses, test_loss),) = launch(plain_loop, flags, nprocs=1)
    script = edited(LM, data=IN_FLOAT64)
    for ranks, batch_size, micro_batches in ((1, 4, 3), (2, 6, 1), (3, 2, 2)):
        split = ("--batch-size", batch_size, "--accumulate", micro_batches)
        on_warm_ranks(script, *flags, *split, "--log-every", 1, "--out", ranks, ranks=ranks)
        torch.testing.assert_close(load(f"{ranks}/model.pt"), weights, atol=1e-7, rtol=0)
        assert [loss for _, loss in logged(ranks, "loss")] == pytest.approx(losses)
        assert logged(ranks, "test_loss") == [(8, pytest.approx(test_loss))]


def test_it_logs_and_evaluates_during_the_run_and_keeps_the_best_weights(capsys):
    known_peak_and_losses = """
def peak_tokens_per_second(*_):
    return 1e9

def evaluate(model, *_, losses=iter([3.0, 2.0, 4.0])):
    loss = next(losses)
    torch.save(model.state_dict(), f"{loss} on rank {dist.get_rank()}.pt")
    return loss

clock = [0]
time.perf_counter = lambda: clock[0]
"""
    script = edited(LM, known_peak_and_losses, after_step="clock[0] += 2")
    on_warm_ranks(script, *tiny_lm_flags(), "--log-every", 4, "--eval-every", 3)
    output = capsys.readouterr().out
    assert output.count("Tokenizing") == 1
    assert logged("out", "test_loss") == [(3, 3.0), (6, 2.0), (8, 4.0)]
    torch.testing.assert_close(load("out/best.pt"), load("2.0 on rank 0.pt"), atol=0, rtol=0)
    # On the script's clock a step takes two seconds. It has two windows on each of two ranks.
    assert logged("out", "tokens_per_second") == [(step, 64) for step in (1, 3, 4, 6, 8)]
    assert logged("out", "mfu")[-1] == (8, 64 / 1e9)
    assert re.search(r"Step 8 \| Loss: \S+ \| 64 tokens/s \| MFU: 0.0%", output)


def test_denormal_numbers_are_flushed_during_training():
    check = "assert torch.tensor(1e-30) * 1e-10 == 0; open('checked', 'w')"
    assert torch.tensor(1e-30) * 1e-10 != 0
    on_warm_ranks(edited(LM, after_step=check), *tiny_lm_flags(), "--steps", 1, ranks=1)
    assert Path("checked").exists()


def test_generate_continues_a_learned_text_without_the_sizes():
    Path("text.txt").write_text("abcdé\n\n" * 200, encoding="utf-8")
    sizes = ("--context", 8, "--width", 24, "--layers", 1, "--heads", 3)
    flags = ("--text", "text.txt", "--steps", 60, "--warmup", 2, "--lr", 0.03, "--out", "out")
    on_warm_ranks(TEMPLATES / LM, *sizes, *flags, ranks=1)
    config = json.loads(Path("out/config.json").read_text())
    assert config == {"context": 8, "width": 24, "layers": 1, "heads": 3}
    assert logged("out", "tokens_per_second") and not logged("out", "mfu")

    greedy = ("--temperature", 0, "--max-new-tokens", 14)  # This is more than the context.
    assert generated("ab", *greedy) == "abcdé\n\nabcdé\n\nab"
    assert generated("", *greedy) == "abcdé\n\nabcdé"
    hot = ("ab", "--temperature", 50, "--max-new-tokens", 14)
    assert generated(*hot) == generated(*hot)
    assert generated(*hot) != generated(*hot, "--seed", 1)

    os.remove("out/model.pt")  # An unfinished run has only its snapshot.
    assert generated("ab", *greedy) == "abcdé\n\nabcdé\n\nab"
    os.remove("out/snapshot.pt")
    with pytest.raises(SystemExit, match="There is no model in out"):
        generated("ab")


def test_generate_never_picks_a_token_that_only_pads_the_vocabulary():
    lm = imported(LM)
    lm.VOCAB_SIZE = 100
    args = lm.parse_args(["--max-new-tokens", "3"])
    model = lm.build_model(args)
    with torch.no_grad():
        model.lm_head.bias[ord("a")] = 100
        model.lm_head.bias[100:] = 1000
    assert len(model.lm_head.bias) > 100 and lm.generate(model, "b", args) == "baaa"


@pytest.mark.parametrize(
    "gpu, precision, tflops",
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA H200 NVL", "bf16", 835),
        ("NVIDIA A100-SXM4-80GB", "fp16", 312),
        ("NVIDIA L4", "bf16", 121),
        ("NVIDIA L40S", "bf16", 362),
        ("Tesla T4", "fp16", 65),
        ("NVIDIA L40", "bf16", None),
        ("NVIDIA RTX A1000", "bf16", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", None),
        ("NVIDIA H100 80GB HBM3", "fp32", None),
    ],
)
def test_the_peak_is_known_only_for_a_listed_gpu_in_16_bits(gpu, precision, tflops, monkeypatch):
    lm = imported(LM)
    lm.dist = SimpleNamespace(get_world_size=lambda: 8)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: gpu)
    args = lm.parse_args(["--precision", precision])
    model = lm.build_model(args)
    peak = lm.peak_tokens_per_second(model, args, torch.device("cuda", 0))
    if tflops is None:
        assert peak is None
    else:
        assert peak * lm.flops_per_token(model, args) == pytest.approx(8 * tflops * 1e12)


def test_the_flops_per_token_are_those_that_torch_counts():
    def count():
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.utils.flop_counter import FlopCounterMode

        lm = imported(LM)
        args = lm.parse_args(["--context", "24"])
        model = lm.build_model(args)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, 24, dtype=torch.long)).sum().backward()
        return counter.get_total_flops(), 24 * lm.flops_per_token(model, args)

    ((counted, estimated),) = launch(count, nprocs=1)
    assert estimated == counted


@pytest.mark.slow
def test_the_commented_lines_swap_in_a_hugging_face_tokenizer(capsys):
    """It uses a tiny GPT-2 tokenizer that is saved in a folder, so that no network is needed."""
    source = (TEMPLATES / LM).read_text()
    head, start, rest = source.partition("    # from transformers import")
    lines, end, tail = rest.partition("\n    return ")
    uncommented = (start + lines).replace("    # ", "    ").replace("openai-community/gpt2", "tiny")
    head = head.replace("VOCAB_SIZE = 256", "VOCAB_SIZE = 258")
    Path("swapped.py").write_text(head + uncommented + end + tail)
    flags = list(map(str, tiny_lm_flags()))

    def train_and_generate():
        from tokenizers import pre_tokenizers
        from transformers import GPT2Tokenizer

        names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "of", "<|endoftext|>"]
        tokenizer = GPT2Tokenizer({name: n for n, name in enumerate(names)}, [("o", "f")])
        tokenizer.save_pretrained("tiny")
        main = runpy.run_path("swapped.py")["main"]
        main(flags)
        main(["--out", "out", "--generate", "été of", "--max-new-tokens", "5"])
        tokens = torch.frombuffer(bytearray(Path("out/tokens.bin").read_bytes()), dtype=torch.int16)
        return tokens.tolist(), tokenizer.decode(tokens.tolist())

    ((tokens, text),) = launch(train_and_generate, nprocs=1)
    assert text == "<|endoftext|>".join(["", *paragraphs(), ""]) and 256 in tokens
    assert len(load("out/model.pt")["lm_head.weight"]) == 320
    assert "été of" in capsys.readouterr().out
