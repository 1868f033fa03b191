"""train_lm.py against a bare packed loop, on one GPU if there is one, and otherwise on the CPU.

python benchmarks/lm_speed.py [TURNS]

The template's speed is the one that it logs. Each time that it has logged, the bare loop takes the
same number of steps, so that a change in the machine's speed affects both alike.
"""

import importlib.util
import json
import math
import os
import statistics
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TEMPLATE = Path(__file__).parents[1] / "scripts/templates/train_lm.py"
TEXT = "\n\n".join(sorted(set(topics.values())))
LR = 0.0006


class Setup(NamedTuple):
    device: str = "cpu"
    precision: str = "fp32"
    compile: bool = False
    vocab_size: int = 256
    context: int = 1024
    layers: int = 4
    heads: int = 4
    width: int = 128
    batch_size: int = 16
    steps_per_turn: int = 1


ON_CPU = Setup()
GPT2_SMALL = Setup(
    device="cuda",
    precision="bf16",
    compile=True,
    vocab_size=50257,
    layers=12,
    heads=12,
    width=768,
    batch_size=12,
    steps_per_turn=20,
)
# The simulation of CUDA cannot run compiled code.
SIMULATED = GPT2_SMALL._replace(
    compile=False, context=8, layers=1, heads=2, width=8, batch_size=2, steps_per_turn=2
)


# ----- The bare loop ------------------------------------------------------------------------------


class BareBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attn_norm = nn.LayerNorm(width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attn_norm(x)).chunk(3, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attn_out = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.proj(attn_out.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class BareGPT(nn.Module):
    """The cheapest usual GPT: no biases, tied embeddings, and the loss in the same graph."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        vocab_size = 64 * math.ceil(setup.vocab_size / 64)
        self.tok_emb = nn.Parameter(0.02 * torch.randn(vocab_size, setup.width))
        self.pos_emb = nn.Parameter(0.02 * torch.randn(setup.context, setup.width))
        blocks = [BareBlock(setup.width, setup.heads) for _ in range(setup.layers)]
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(setup.width, bias=False))

    def forward(self, windows: Tensor) -> Tensor:
        x = self.blocks(F.embedding(windows[:, :-1], self.tok_emb) + self.pos_emb)
        logits = F.linear(x, self.tok_emb)
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def bare_loop(setup: Setup, tokens: Tensor) -> Iterator[float]:
    """Yield the tokens per second of each turn. The whole text is on the device."""
    model = BareGPT(setup).to(setup.device)
    if setup.compile:
        model.compile()
    optimizer = torch.optim.AdamW(model.parameters(), LR, (0.9, 0.95), weight_decay=0.1, fused=True)
    windows = tokens.to(setup.device).unfold(0, setup.context + 1, setup.context)
    while True:
        start = time.perf_counter()
        for _ in range(setup.steps_per_turn):
            rows = torch.randint(len(windows), (setup.batch_size,), device=setup.device)
            with torch.autocast(setup.device, torch.bfloat16, enabled=setup.precision == "bf16"):
                loss = model(windows[rows])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        last_loss = loss.item()  # On a GPU, this waits for all the steps.
        seconds = time.perf_counter() - start
        assert math.isfinite(last_loss), "The bare loop has diverged."
        yield setup.steps_per_turn * setup.batch_size * setup.context / seconds


# ----- The template -------------------------------------------------------------------------------


def load_template(vocab_size: int) -> ModuleType:
    spec = importlib.util.spec_from_file_location("train_lm", TEMPLATE)
    template = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(template)

    def hash_words(text: str) -> list[int]:
        """Use the whole vocabulary, as a real tokenizer would, with nothing to download."""
        return [zlib.crc32(word.encode()) % vocab_size for word in text.split()]

    if vocab_size != template.VOCAB_SIZE:
        template.VOCAB_SIZE = vocab_size
        template.build_tokenizer = lambda: (hash_words, str, 0)
    return template


def train_template(
    template: ModuleType, setup: Setup, turns: int, after_turn: Callable[[], None]
) -> list[dict[str, float]]:
    """Return the records in metrics.jsonl that have a throughput."""

    class PausingLogger(template.MetricsLogger):
        def reduce_and_log(self) -> None:
            super().reduce_and_log()
            after_turn()
            self.reset()  # The other contender's turn is not part of the template's time.

    template.MetricsLogger = PausingLogger
    steps = turns * setup.steps_per_turn
    flags = [f"--lr={LR}", f"--log-every={setup.steps_per_turn}"]
    flags += [f"--{name}={steps}" for name in ("steps", "eval-every", "save-every")]
    for name in ("device", "precision", "context", "layers", "heads", "width", "batch_size"):
        flags.append(f"--{name.replace('_', '-')}={getattr(setup, name)}")
    if setup.compile:
        flags.append("--compile")
    with tempfile.TemporaryDirectory() as out, redirect_stdout(None):
        template.main([*flags, f"--out={out}"])
        records = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    return [record for record in records if "tokens_per_second" in record]


# ----- Timing and reporting -----------------------------------------------------------------------


WARM_UP_TURNS = 2


def summary(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main(turns: int) -> None:
    setup = GPT2_SMALL if torch.cuda.is_available() else ON_CPU
    if "STAND_IN_GPUS" in os.environ:
        print("CUDA is simulated, so these figures say nothing about a GPU.\n")
        setup = SIMULATED
    template = load_template(setup.vocab_size)
    encode, _, _ = template.build_tokenizer()
    bare_turns = bare_loop(setup, torch.tensor(list(encode(TEXT))))
    bare_speeds = []
    records = train_template(
        template, setup, WARM_UP_TURNS + turns, lambda: bare_speeds.append(next(bare_turns))
    )
    assert len(records) == len(bare_speeds) >= WARM_UP_TURNS + turns
    our_speeds = [record["tokens_per_second"] for record in records[-turns:]]
    bare_speeds = bare_speeds[-turns:]

    print(", ".join(f"{name} {value}" for name, value in setup._asdict().items()))
    print("\n| Contender | Tokens per second | MFU | `train_lm.py` is |\n|---|---|---|---|")
    # The models do the same matrix multiplications, so the template's FLOP count holds for both.
    mfu_per_speed = records[-1].get("mfu", 0) / our_speeds[-1]
    for name, speeds in {"bare packed loop": bare_speeds, "`train_lm.py`": our_speeds}.items():
        mfu = f"{mfu_per_speed * statistics.median(speeds):.1%}" if mfu_per_speed else "not known"
        ratios = [ours / theirs for ours, theirs in zip(our_speeds, speeds)]
        ratio = "" if speeds is our_speeds else summary(ratios, ".2f")
        print(f"| {name} | {summary(speeds, ',.0f')} | {mfu} | {ratio} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
