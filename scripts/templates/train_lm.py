"""Pretrain a GPT on your text with DDP. To resume, run the same command again.

One GPU:
    python train_lm.py --text corpus.txt --precision bf16
One node, with a rank for each GPU, and GPT-2 small's layers (see also build_tokenizer):
    torchrun --standalone --nproc-per-node=gpu train_lm.py --text corpus.txt --precision bf16 \\
        --compile --context 1024 --width 768 --layers 12 --heads 12 \\
        --accumulate 8 --lr 0.0006 --warmup 200 --steps 5000
Two nodes (run this on each, with N = 0 or 1, and node 0's address as NODE_0):
    torchrun --nnodes=2 --nproc-per-node=gpu --node-rank=N --master-addr=NODE_0 \\
        train_lm.py --text corpus.txt --precision bf16
Two ranks on a laptop:
    torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 train_lm.py --device cpu
Write text with the trained model:
    python train_lm.py --generate "Once upon a time"

--text is a UTF-8 text file in which blank lines separate the documents, or a JSONL file with a
"text" field on each line. The end of the text is held out for evaluation.

Ctrl-C, SIGTERM and SIGUSR1 save a snapshot and stop the job. The folder --out receives:
    tokens.bin     the tokenized text, which tokens.json describes
    snapshot.pt    everything that is needed to resume
    best.pt        the weights with the lowest test loss
    model.pt       the final weights, whose sizes are in config.json
    metrics.jsonl  the loss, learning rate, throughput, MFU, peak memory and test loss

To change the model, the tokenizer or the optimizer, edit "Your part". Read "Training" next, and
then "Packing and batching". The later sections are plumbing and safeguards.

If the nodes cannot connect, set GLOO_SOCKET_IFNAME to their network interface, such as eth0.
To fine-tune a Hugging Face model, use finetune_lm.py instead.
"""

from __future__ import annotations

import argparse
import ctypes
import fcntl
import io
import itertools
import json
import math
import mmap
import os
import resource
import shutil
import signal
import socket
import sys
import time
import warnings
import zipfile
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, BinaryIO, TextIO

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported before any process group exists, or gloo can crash at exit.
import torch.nn.functional as F
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed.elastic.multiprocessing.errors import record
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

# ----- Your part ----------------------------------------------------------------------------------


VOCAB_SIZE = 256


def build_tokenizer() -> tuple[Callable[[str], Sequence[int]], Callable[[list[int]], str], int]:
    """Return encode, decode, and the boundary token that separates documents. Ours are bytes."""
    # For GPT-2's tokenizer, set VOCAB_SIZE to 50257, and use these lines:
    # from transformers import AutoTokenizer
    # tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    # encode = lambda text: tokenizer.encode(text, add_special_tokens=False, verbose=False)
    # return encode, tokenizer.decode, tokenizer.eos_token_id
    return str.encode, lambda tokens: bytes(tokens).decode(errors="replace"), 0


def build_model(args: argparse.Namespace) -> nn.Module:
    """Return a model that maps tokens (batch, position) to logits (batch, position, vocabulary)."""
    vocab_size = 64 * math.ceil(VOCAB_SIZE / 64)  # A GPU is much faster on a multiple of 64.
    return GPT(vocab_size, args.context, args.width, args.layers, args.heads)


class GPT(nn.Module):
    def __init__(self, vocab_size: int, context: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.tok_emb = nn.Embedding(vocab_size, width)
        self.pos_emb = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.ln_f = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, vocab_size)
        nn.init.normal_(self.tok_emb.weight, std=0.3)
        nn.init.normal_(self.pos_emb.weight, std=0.3)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.tok_emb(tokens) + self.pos_emb(positions)
        x = self.blocks(x)
        return self.lm_head(self.ln_f(x))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln_1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))

    def attention(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        qkv = self.qkv(x).view(batch, length, 3, self.heads, width // self.heads)
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
        attn_out = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.proj(attn_out.transpose(1, 2).reshape(batch, length, width))


def build_optimizer(model: nn.Module, args: argparse.Namespace) -> Optimizer:
    """Return AdamW. As is usual, the biases and the normalization layers get no weight decay."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in parameters if parameter.dim() > 1]
    vectors = [parameter for parameter in parameters if parameter.dim() <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=args.lr, betas=(0.9, 0.95), fused=True)


def learning_rate(step: int, args: argparse.Namespace) -> float:
    """A linear warm-up to --lr, and then a cosine decay to a tenth of it."""
    if step < args.warmup:
        return args.lr * (step + 1) / args.warmup
    min_lr = args.lr / 10
    progress = (step - args.warmup) / (args.steps - args.warmup)
    return min_lr + 0.5 * (args.lr - min_lr) * (1 + math.cos(math.pi * progress))


def compute_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean loss per token."""
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


# ----- Flags --------------------------------------------------------------------------------------


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--text", type=Path, help="text or JSONL; by default, Python's help topics")
    parser.add_argument("--context", type=positive_int, default=64, help="tokens per window")
    parser.add_argument("--width", type=positive_int, default=64, help="the embedding size")
    parser.add_argument("--layers", type=positive_int, default=2)
    parser.add_argument("--heads", type=positive_int, default=4)
    parser.add_argument("--steps", type=positive_int, default=500, help="optimizer steps")
    parser.add_argument("--batch-size", type=positive_int, default=16, help="per micro-batch")
    parser.add_argument("--accumulate", type=positive_int, default=1, help="micro-batches per rank")
    parser.add_argument("--lr", type=float, default=0.01, help="the peak learning rate")
    parser.add_argument("--warmup", type=int, default=30, help="in steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default="runs/train_lm", help="the run's folder")
    parser.add_argument("--log-every", type=positive_int, default=50, help="in steps")
    parser.add_argument("--eval-every", type=positive_int, default=250, help="in steps")
    parser.add_argument("--save-every", type=positive_int, default=500, help="in steps")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--generate", metavar="PROMPT", help="write text instead of training")
    parser.add_argument("--max-new-tokens", type=positive_int, default=200, help="for --generate")
    parser.add_argument("--temperature", type=float, default=0.8, help="for --generate")
    args = parser.parse_args(argv)
    if args.width % args.heads != 0:
        parser.error(f"--width {args.width} must be a multiple of --heads {args.heads}")
    return args


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


# ----- Training -----------------------------------------------------------------------------------


def train(args: argparse.Namespace, device: torch.device) -> bool:
    """Return True if the run has finished, and False if a signal has stopped it."""
    stop = StopRequest()

    # Build the data, the model and the optimizer.
    tokens, checksum, token_map = load_tokens(args)
    train_set, test_set = split_tokens(tokens, args)
    torch.manual_seed(args.seed)
    model = build_model(args).to(device).train()
    optimizer = build_optimizer(model, args)
    scaler = GradScaler(device.type, enabled=args.precision == "fp16")
    settings = describe_run(checksum, optimizer, args)
    check_ranks_agree(args, settings)
    ddp_model = wrap_in_ddp(model)

    # Resume, if --out has a snapshot of this same run.
    state = TrainState(model, optimizer, scaler, device, settings)
    if load_snapshot(state, args.out):
        warm_up_ddp(ddp_model, device)
    elif dist.get_rank() == 0:  # Any results in the folder are another run's, so set them aside.
        set_aside(args.out, ["model.pt", "best.pt", "config.json", "metrics.jsonl"])
    if dist.get_rank() == 0:
        save_config(args)
    if has_finished(state, args.steps, args.out / "model.pt"):
        return True

    # Compiling the loss as well fuses its softmax, so the logits are never copied to float32.
    loss_fn = torch.compile(compute_loss) if args.compile else compute_loss
    if args.compile:
        model.compile()  # This is torch.compile in place, so the state_dict keeps its keys.
    sampler = StepSampler(len(train_set), state.step, args)
    loader = DataLoader(train_set, batch_sampler=sampler, pin_memory=device.type == "cuda")
    logger = MetricsLogger(state, args.out, peak_tokens_per_second(model, args, device))
    stop.listen()

    for inputs, targets in logger.time_loading(loader):
        seed_step(args.seed, state.step)
        loss = train_step(ddp_model, loss_fn, inputs, targets, state, args)
        state.step += 1
        logger.add_step(loss, targets.numel())
        token_map.madvise(mmap.MADV_DONTNEED)  # Leave the pages that were read to the page cache.

        # These calls communicate, so do not put them under `if rank == 0`.
        stopping = stop.requested_on_any_rank()
        evaluating = state.step % args.eval_every == 0 and state.step < args.steps
        saving = stopping or state.step % args.save_every == 0 or state.step == args.steps
        if evaluating or saving or state.step == 1 or state.step % args.log_every == 0:
            logger.reduce_and_log()  # It exits if the loss is NaN, so that NaN is never saved.
        if evaluating:
            evaluate_and_log(test_set, state, logger, args)
        if saving:
            save_snapshot(state, args.out)
        if stopping:
            return False

    evaluate_and_log(test_set, state, logger, args)
    if dist.get_rank() == 0:
        set_aside(args.out, ["model.pt"])
        save_atomically(cpu_weights(model), args.out / "model.pt")
    return True


def train_step(
    ddp_model: nn.Module,
    loss_fn: Callable[[Tensor, Tensor], Tensor],
    inputs: Tensor,
    targets: Tensor,
    state: TrainState,
    args: argparse.Namespace,
) -> Tensor:
    """Take one optimizer step, in --accumulate micro-batches. Returns this rank's mean loss."""
    micro_inputs = inputs.to(state.device, non_blocking=True).chunk(args.accumulate)
    micro_targets = targets.to(state.device, non_blocking=True).chunk(args.accumulate)
    local_loss = torch.zeros((), device=state.device)
    for micro_step in range(args.accumulate):
        is_last = micro_step == args.accumulate - 1
        with sync_gradients(ddp_model, enabled=is_last):
            with autocast(args.precision, state.device):
                loss = loss_fn(ddp_model(micro_inputs[micro_step]), micro_targets[micro_step])
            # Every micro-batch has the same number of tokens, so a mean of their means is exact.
            loss = loss / args.accumulate
            state.scaler.scale(loss).backward()
        local_loss += loss.detach()
    optimizer_step(state, learning_rate(state.step, args))
    return local_loss


MAX_GRAD_NORM = 1.0


def optimizer_step(state: TrainState, lr: float) -> None:
    """Clip the averaged gradients, and update the weights. The scaler acts only with fp16."""
    for group in state.optimizer.param_groups:
        group["lr"] = lr
    state.scaler.unscale_(state.optimizer)  # Clipping must see the gradients at their true size.
    nn.utils.clip_grad_norm_(state.model.parameters(), MAX_GRAD_NORM)
    state.scaler.step(state.optimizer)
    state.scaler.update()
    state.optimizer.zero_grad()


def wrap_in_ddp(model: nn.Module, **options: Any) -> nn.Module:
    if dist.get_world_size() == 1:  # There is nothing to average, and DDP would only cost time.
        return model
    return DistributedDataParallel(model, gradient_as_bucket_view=True, **options)


def sync_gradients(ddp_model: nn.Module, enabled: bool) -> AbstractContextManager:
    """Put both passes inside this. If it is not enabled, the gradients only accumulate locally."""
    if isinstance(ddp_model, DistributedDataParallel) and not enabled:
        return ddp_model.no_sync()
    return nullcontext()


@torch.no_grad()
def evaluate(
    model: nn.Module, test_set: TokenWindows, args: argparse.Namespace, device: torch.device
) -> float:
    """Return the mean loss per token. Every rank must call this, with the unwrapped model."""
    # DistributedSampler would pad the test set with repeated windows.
    indices = range(dist.get_rank(), len(test_set), dist.get_world_size())
    loader = DataLoader(test_set, batch_size=args.batch_size, sampler=indices)
    loss_sum = torch.zeros((), dtype=torch.float64, device=device)
    model.eval()
    # Compiling the model again for evaluation would take longer than evaluating it.
    with torch.compiler.set_stance("force_eager"), autocast(args.precision, device):
        for inputs, targets in loader:
            logits = model(inputs.to(device, non_blocking=True))
            loss_sum += compute_loss(logits, targets.to(device, non_blocking=True)) * len(inputs)
    model.train()
    dist.all_reduce(loss_sum)
    return require_finite(loss_sum.item() / len(test_set), "test loss")


def evaluate_and_log(
    test_set: TokenWindows, state: TrainState, logger: MetricsLogger, args: argparse.Namespace
) -> None:
    test_loss = evaluate(state.model, test_set, args, state.device)
    log(f"Test loss: {test_loss:.4f} ({len(test_set) * args.context} tokens)")
    logger.write(test_loss=test_loss)
    if test_loss < state.best_loss:
        state.best_loss = test_loss
        if dist.get_rank() == 0:
            save_atomically(cpu_weights(state.model), args.out / "best.pt")
    logger.reset()  # The time that this took is not part of the training throughput.


# ----- Packing and batching -----------------------------------------------------------------------


class TokenWindows(Dataset):
    """Cuts a stream of tokens into full windows. A target is the token that follows its input."""

    def __init__(self, tokens: Tensor, context: int) -> None:
        self.tokens = tokens
        self.context = context

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.context

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        start = index * self.context
        window = self.tokens[start : start + self.context + 1].long()
        return window[:-1], window[1:]


MAX_TEST_TOKENS = 500_000


def split_tokens(tokens: Tensor, args: argparse.Namespace) -> tuple[TokenWindows, TokenWindows]:
    """Return the training set and the test set, which is the last 5% of the text at most."""
    test_windows = max(min(len(tokens) // 20, MAX_TEST_TOKENS) // args.context, 1)
    test_tokens = test_windows * args.context + 1
    step_tokens = global_batch_size(args) * args.context
    if len(tokens) <= step_tokens + test_tokens:
        raise SystemExit(
            f"The text's {len(tokens):,} tokens are too few for one step of {step_tokens:,} and "
            f"a test set of {test_tokens:,}. Give a longer text, or lower --context, "
            "--batch-size or --accumulate."
        )
    train_set = TokenWindows(tokens[:-test_tokens], args.context)
    test_set = TokenWindows(tokens[-test_tokens:], args.context)
    epochs = args.steps * global_batch_size(args) / len(train_set)
    log(f"{args.steps:,} steps of {step_tokens:,} tokens make {epochs:.3g} epochs.")
    return train_set, test_set


class StepSampler(Sampler):
    """Yields the indices of this rank's windows for each step, from `first_step` on.

    An epoch visits every window once, in a new order. A step's global batch depends only on the
    seed and the step, so it is the same however it is split over ranks and micro-batches.
    """

    def __init__(self, windows: int, first_step: int, args: argparse.Namespace) -> None:
        self.windows = windows
        self.steps = range(first_step, args.steps)
        self.global_batch_size = global_batch_size(args)
        self.seed = args.seed

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[list[int]]:
        for step in self.steps:
            indices = []
            for offset in range(dist.get_rank(), self.global_batch_size, dist.get_world_size()):
                epoch, index = divmod(step * self.global_batch_size + offset, self.windows)
                indices.append(shuffled_index(index, self.windows, hash((self.seed, epoch))))
            yield indices


def shuffled_index(index: int, size: int, seed: int) -> int:
    """Return one item of a random permutation of range(size), without storing the permutation."""
    bits = size.bit_length()
    while True:
        for round_number in range(4):  # Each of these lines maps range(2**bits) onto itself 1 to 1.
            key = hash((seed, round_number))
            index = (index * (key | 1) + (key >> 24)) % 2**bits
            index ^= index >> (bits // 2 + 1)
        if index < size:  # Repeating until the result is in range is known as cycle walking.
            return index


def global_batch_size(args: argparse.Namespace) -> int:
    return args.batch_size * args.accumulate * dist.get_world_size()


# ----- Generating text ----------------------------------------------------------------------------


@torch.no_grad()
def generate(model: nn.Module, prompt: str, args: argparse.Namespace) -> str:
    """Return the prompt and its continuation. The end of a document appears as a blank line."""
    encode, decode, boundary = build_tokenizer()
    device = next(model.parameters()).device
    tokens = [boundary, *encode(prompt)]
    for _ in range(args.max_new_tokens):
        inputs = torch.tensor([tokens[-args.context :]], device=device)
        logits = model(inputs)[0, -1, :VOCAB_SIZE]
        if args.temperature > 0:
            next_token = torch.multinomial(F.softmax(logits / args.temperature, dim=0), 1)
        else:
            next_token = logits.argmax()
        tokens.append(int(next_token))
    runs = itertools.groupby(tokens, key=lambda token: token == boundary)
    return "\n\n".join(decode(list(run)) for is_boundary, run in runs if not is_boundary)


def load_trained_model(args: argparse.Namespace) -> nn.Module:
    """Load the model in --out, and set the sizes in `args` to the ones that it was trained with."""
    if (args.out / "model.pt").exists():
        weights = read_checkpoint(args.out / "model.pt")
    elif (args.out / "snapshot.pt").exists():  # The run has not finished yet.
        weights = read_snapshot(args.out / "snapshot.pt")["model"]
    else:
        raise SystemExit(f"There is no model in {args.out}. Train one first, or change --out.")
    try:
        vars(args).update(json.loads((args.out / "config.json").read_bytes()))
    except (OSError, ValueError) as error:
        raise SystemExit(
            f"Cannot read {args.out}/config.json: {error}. If an earlier version of this template "
            f"trained the model, run `ddp-tutorial upgrade {args.out}`."
        ) from None
    model = build_model(args)
    model.load_state_dict(weights)
    return model.eval()


# ----- Tokenizing the text ------------------------------------------------------------------------


def load_tokens(args: argparse.Namespace) -> tuple[Tensor, int, mmap.mmap]:
    """Return the text's tokens, their checksum, and the memory map of the file that holds them."""
    tokens_path = args.out / "tokens.bin"
    info_path = args.out / "tokens.json"
    args.out.mkdir(parents=True, exist_ok=True)
    # The first rank to get the lock tokenizes. At a barrier, the others could time out.
    with (args.out / ".tokens.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        text_path = args.text or write_default_text(args.out / "help_topics.txt")
        info = read_token_info(info_path, text_path)
        if info is None or not tokens_path.exists():
            info = tokenize(text_path, tokens_path)
            with open_atomically(info_path) as file:
                file.write(json.dumps(info).encode())
        with tokens_path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), length=0, access=mmap.ACCESS_READ)
    if file_checksum(tokens_path) != info["checksum"]:
        raise SystemExit(f"{tokens_path} is damaged. Delete it, and it will be written again.")

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that the tensor must not be written to.
        tokens = torch.frombuffer(mapped, dtype=token_type()[1])
    documents = "1 document" if info["documents"] == 1 else f"{info['documents']:,} documents"
    log(f"Found {documents} and {len(tokens):,} tokens in {text_path}.")
    if is_jsonl(text_path):
        log('Each line of this JSONL file is a document, and only its "text" is read.')
    else:
        log("Blank lines separate documents. If each line is one, put a blank line after each.")
    return tokens, info["checksum"], mapped


def tokenize(text_path: Path, tokens_path: Path) -> dict[str, Any]:
    """Write the tokens of all documents to a file, with the boundary token around each document."""
    source = describe_source(text_path)
    require_disk_space(text_path, tokens_path.parent)
    print(f"Tokenizing {text_path} into {tokens_path}\n", end="", flush=True)
    encode, _, boundary = build_tokenizer()
    documents = 0
    with open_atomically(tokens_path) as file:
        pending = [boundary]
        for piece, ends_document in read_pieces(text_path):
            pending.extend(encode(piece))
            if ends_document:
                pending.append(boundary)
                documents += 1
            if len(pending) >= PIECE_SIZE:
                write_tokens(pending, file)
                pending.clear()
        write_tokens(pending, file)
        if documents == 0:
            raise SystemExit(f"{text_path} is empty. Give --text a file with some text in it.")
    return source | {
        "documents": documents,
        "checksum": file_checksum(tokens_path),
        "text_checksum": file_checksum(text_path),
    }


def write_tokens(tokens: list[int], file: BinaryIO) -> None:
    if max(tokens, default=0) >= VOCAB_SIZE:
        raise SystemExit(f"The tokenizer gave token {max(tokens)}. Raise VOCAB_SIZE.")
    file.write(array(token_type()[0], tokens))


PIECE_SIZE = 2**16  # The text is read this many characters at a time, so memory stays bounded.
MAX_JSONL_LINE = 2**24


def read_pieces(path: Path) -> Iterator[tuple[str, bool]]:
    """Yield the text in pieces, each with whether it is the last piece of its document."""
    reader = read_jsonl if is_jsonl(path) else read_plain_text
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from reader(file)
    except UnicodeDecodeError:
        raise SystemExit(f"{path} is not UTF-8 text. Decompress it, or save it as UTF-8.") from None


def read_plain_text(file: TextIO) -> Iterator[tuple[str, bool]]:
    piece = ""
    at_line_start = True
    while line := file.readline(PIECE_SIZE):
        if "\0" in line:
            raise SystemExit(f"{file.name} has NUL bytes, as UTF-16 has. Save it as UTF-8 text.")
        if at_line_start and line.isspace():
            if piece:
                yield piece.removesuffix("\n"), True
            piece = ""
        elif len(piece) >= PIECE_SIZE:
            yield piece, False
            piece = line
        else:
            piece += line
        at_line_start = line.endswith("\n")
    if piece:
        yield piece.removesuffix("\n"), True


def read_jsonl(file: TextIO) -> Iterator[tuple[str, bool]]:
    lines = iter(lambda: file.readline(MAX_JSONL_LINE), "")
    for number, line in enumerate(lines, start=1):
        if line.isspace():
            continue
        try:
            if len(line) == MAX_JSONL_LINE:
                raise ValueError(f"it is longer than {MAX_JSONL_LINE:,} characters")
            values = json.loads(line)
            if not isinstance(values, dict) or not isinstance(values.get("text"), str):
                raise ValueError('it has no "text" string')
            values["text"].encode()  # JSON can escape half of a character, which has no encoding.
        except ValueError as error:
            raise SystemExit(
                f"Cannot read line {number} of {file.name}: {getattr(error, 'msg', error)}. "
                'Each line of a JSONL file must look like {"text": "One document."}'
            ) from None
        if values["text"].strip():
            yield values["text"], True


def is_jsonl(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        start = "".join(file.read(100).split())
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json") or start.startswith(('{"', '[{"'))


def read_token_info(info_path: Path, text_path: Path) -> dict[str, Any] | None:
    """Return the description of the saved tokens, if they come from this text and tokenizer."""
    source = describe_source(text_path)
    try:
        info = json.loads(info_path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if (info["tokenizer"], info["text_bytes"]) == (source["tokenizer"], source["text_bytes"]):
        untouched = info["text_stamp"] == source["text_stamp"]  # This saves reading the text.
        if untouched or info["text_checksum"] == file_checksum(text_path):
            return info
    if info_path.with_name("snapshot.pt").exists():  # Do not overwrite that run's tokens.
        raise SystemExit(
            f"{info_path.parent} holds a run with another text or tokenizer. "
            f"Match it, or change --out. If its snapshot is for this text, delete {info_path}."
        )
    return None


SAMPLE_TEXT = "The committee's report, which ran to 214 pages, was read by nobody.\nÉté, 夏, лето."


def describe_source(path: Path) -> dict[str, Any]:
    if not path.is_file() or not os.access(path, os.R_OK):
        raise SystemExit(f"{path} is not a readable file. Give --text a text or JSONL file.")
    status = path.stat()
    encode, _, boundary = build_tokenizer()
    return {
        "text_bytes": status.st_size,
        "text_stamp": [status.st_ino, status.st_mtime_ns, status.st_ctime_ns],
        "tokenizer": [VOCAB_SIZE, boundary, *encode(SAMPLE_TEXT)],
    }


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def require_disk_space(text_path: Path, folder: Path) -> None:
    encode, _, _ = build_tokenizer()
    tokens_per_byte = len(encode(SAMPLE_TEXT)) / len(SAMPLE_TEXT.encode())
    needed = text_path.stat().st_size * tokens_per_byte * token_type()[1].itemsize
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise SystemExit(
            f"The tokens of {text_path} need about {needed / 1e9:.3g} GB, but {folder} has only "
            f"{free / 1e9:.3g} GB free. Put --out on a larger disk, or give a shorter text."
        )


def token_type() -> tuple[str, torch.dtype]:
    """The smallest type that holds every token, as the array module and torch name it."""
    if VOCAB_SIZE <= 2**8:
        return "B", torch.uint8
    if VOCAB_SIZE <= 2**16:
        return "H", torch.uint16
    return "i", torch.int32


def write_default_text(path: Path) -> Path:
    """Every Python has about half a megabyte of English, which help("for") and the like print."""
    if not path.exists():
        with open_atomically(path) as file:
            file.write("\n\n".join(sorted(set(topics.values()))).encode())
    return path


# ----- Snapshots ----------------------------------------------------------------------------------


SNAPSHOT_FORMAT = 2


class TrainState:
    """What a snapshot holds. Add any state of your own to state_dict and load_state_dict.

    The step determines the learning rate, the batch and the random numbers, so none is saved.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scaler: GradScaler,
        device: torch.device,
        settings: dict[str, Any],
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.scaler = scaler
        self.device = device
        self.settings = settings  # What must not change when the run is resumed.
        self.step = 0  # The number of steps that are done.
        self.best_loss = math.inf

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": SNAPSHOT_FORMAT,
            "saved_at": time.time(),
            "settings": self.settings,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "step": self.step,
            "best_loss": self.best_loss,
        }

    def load_state_dict(self, snapshot: dict[str, Any]) -> None:
        self.model.load_state_dict(snapshot["model"])
        self.optimizer.load_state_dict(snapshot["optimizer"])
        self.scaler.load_state_dict(snapshot["scaler"])
        self.step = snapshot["step"]
        self.best_loss = snapshot["best_loss"]


def save_snapshot(state: TrainState, out: Path) -> None:
    """Every rank must call this, although only rank 0 writes."""
    if dist.get_rank() == 0:
        require_finite_weights(state.model)
        require_finite_optimizer(state.optimizer)
        save_atomically(state.state_dict(), out / "snapshot.pt")
    dist.barrier()  # No rank may exit before the file is complete.


def load_snapshot(state: TrainState, out: Path) -> bool:
    """Restore `state` if there is a snapshot, and return whether there was one."""
    path = out / "snapshot.pt"
    snapshot: Any = read_snapshot(path) if path.exists() else None

    # If the nodes do not share a disk, all ranks take the newest snapshot that any of them sees.
    versions = gather_from_ranks((snapshot["step"], snapshot["saved_at"]) if snapshot else ())
    if len(set(versions)) > 1:
        objects = [snapshot]
        dist.broadcast_object_list(objects, src=versions.index(max(versions)))
        snapshot = objects[0]
    if snapshot is None:
        return False

    require_same_settings(snapshot["settings"], state.settings, path)
    state.load_state_dict(snapshot)
    log(f"Resuming from {path} at step {state.step}, with its optimizer")
    return True


def seed_step(seed: int, step: int) -> None:
    """Give each rank its own dropout masks, in a way that leaves no RNG state to save."""
    torch.manual_seed(hash((seed, step, dist.get_rank())))


def has_finished(state: TrainState, steps: int, model_path: Path) -> bool:
    """A run that was stopped after its last step, but before it saved the model, has not."""
    if state.step < steps or not any(gather_from_ranks(model_path.exists())):
        return False
    log("This run has already finished, so nothing was trained. Change --out to start a new one.")
    return True


def save_config(args: argparse.Namespace) -> None:
    """Record the sizes that --generate needs."""
    sizes = {name: vars(args)[name] for name in ("context", "width", "layers", "heads")}
    with open_atomically(args.out / "config.json") as file:
        file.write(json.dumps(sizes).encode())


def warm_up_ddp(ddp_model: nn.Module, device: torch.device) -> None:
    """Run a throwaway backward pass, so that the next step is rounded as in the original run.

    DDP regroups the gradients after its first backward pass, which changes the order of the sums.
    """
    if dist.get_world_size() > 2:  # With two ranks, the order makes no difference.
        tokens = torch.zeros(1, 1, dtype=torch.long, device=device)
        compute_loss(ddp_model(tokens), tokens).backward()
        ddp_model.zero_grad()


# ----- Setting up the process group ---------------------------------------------------------------


@record  # If a rank fails, torchrun's final report shows its traceback.
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    device = choose_device(args.device)
    if device.type == "cpu":
        tune_for_cpu()
    if args.generate is None:
        run_training(args, device)
    elif os.environ.get("RANK", "0") == "0":
        model = load_trained_model(args).to(device)
        torch.manual_seed(args.seed)
        print(generate(model, args.generate, args))


def run_training(args: argparse.Namespace, device: torch.device) -> None:
    init_distributed(device)
    with lock_folder(args.out) if dist.get_rank() == 0 else nullcontext():
        dist.barrier()  # No rank may touch the folder before rank 0 has its lock.
        finished = train(args, device)
    dist.destroy_process_group()  # Only after train() has freed DDP, or gloo can hang at exit.
    if not finished:  # Exit with an error, or a scheduler would think that the job is done.
        raise SystemExit("Stopped by a signal, and saved. Run the same command to resume.")


def choose_device(requested: str) -> torch.device:
    """Return this rank's GPU. "auto" gives the CPU only if the node has no GPU at all."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if requested == "cpu" or (requested == "auto" and gpus == 0):
        return torch.device("cpu")
    if gpus == 0:
        raise SystemExit("torch sees no GPU on this node. Check nvidia-smi, or use --device cpu.")
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks > gpus:
        raise SystemExit(
            f"{ranks} ranks on this node but {gpus} GPUs. "
            f"Use --nproc-per-node={gpus}, or --device cpu."
        )
    # Slurm can show each rank only its own GPU, which then has index 0.
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    torch.cuda.set_device(device)
    # cuDNN times its convolution algorithms on the first batch, and keeps the fastest.
    torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
    return device


TIMEOUT = timedelta(minutes=10)  # How long a rank waits for the others, also while one downloads.


def init_distributed(device: torch.device) -> None:
    # CPU tensors go through gloo, so the ranks can agree to stop without waiting for their GPUs.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if "WORLD_SIZE" in os.environ:  # torchrun has described the job in environment variables.
        init_restartable_process_group(backend, device)
    else:  # Plain python runs a job of one rank.
        gpu = device if device.type == "cuda" else None
        store = dist.HashStore()
        dist.init_process_group(backend, store=store, rank=0, world_size=1, device_id=gpu)
    log_placement(device)


def init_restartable_process_group(backend: str, device: torch.device) -> None:
    """This is dist.init_process_group(backend), with a workaround for torchrun's --max-restarts.

    torchrun keeps its store across restarts, so new ranks could read the addresses of dead ones.
    """
    store, rank, world_size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    attempt = store.add("attempts", 0)  # Adding 0 reads the counter.
    store.delete_key("exception_dump")  # NCCL sets this key on a failure, and aborts if it sees it.
    with require_same_device_type(device):
        dist.init_process_group(
            backend,
            store=dist.PrefixStore(f"attempt {attempt}", store),
            rank=rank,
            world_size=world_size,
            timeout=TIMEOUT,
            device_id=device if device.type == "cuda" else None,
        )
    store.add("attempts", 1)  # All ranks have connected, so they have all read the old value.


# ----- Logging ------------------------------------------------------------------------------------


class MetricsLogger:
    """Sums the loss on the device, and reports the steps since its last report."""

    def __init__(self, state: TrainState, out: Path, peak_throughput: float | None = None) -> None:
        self.state = state
        self.path = out / "metrics.jsonl"
        self.peak_throughput = peak_throughput
        self.reset()
        if dist.get_rank() == 0 and self.path.exists():
            self.drop_records_after_snapshot()

    def reset(self) -> None:
        self.steps = 0
        self.tokens = 0
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=self.state.device)
        self.data_wait = 0.0
        self.start = time.perf_counter()

    def time_loading(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield the batches, and measure how long the loop waits for them."""
        requested_at = time.perf_counter()
        for batch in batches:
            self.data_wait += time.perf_counter() - requested_at
            yield batch
            requested_at = time.perf_counter()

    def add_step(self, loss: Tensor, tokens: int) -> None:
        self.steps += 1
        self.tokens += tokens
        self.loss_sum += loss  # Reading it here would wait for the GPU at every step.

    def reduce_and_log(self) -> None:
        """Log the ranks' mean loss and their total throughput. Exit if the loss is not finite."""
        local_sums = [self.loss_sum.item(), self.tokens, self.data_wait]
        sums = torch.tensor(local_sums, dtype=torch.float64)
        dist.all_reduce(sums)
        loss_sum, tokens, data_wait = sums.tolist()
        world_size = dist.get_world_size()
        seconds = time.perf_counter() - self.start
        loss = require_finite(loss_sum / (self.steps * world_size), "loss")
        require_finite_gradients(self.state.scaler)
        throughput = tokens / seconds
        mfu = throughput / self.peak_throughput if self.peak_throughput else None
        message = f"Step {self.state.step} | Loss: {loss:.4f} | {throughput:,.0f} tokens/s"
        log(message if mfu is None else f"{message} | MFU: {mfu:.1%}")
        self.write(
            loss=loss,
            lr=self.state.optimizer.param_groups[0]["lr"],
            tokens_per_second=throughput,
            mfu=mfu,
            data_wait_fraction=data_wait / (seconds * world_size),
            peak_memory_bytes=peak_memory_bytes(self.state.device),
        )
        self.reset()

    def write(self, **values: float | None) -> None:
        if dist.get_rank() == 0:
            known = {name: value for name, value in values.items() if value is not None}
            with self.path.open("a") as file:
                file.write(json.dumps({"step": self.state.step, **known}) + "\n")

    def drop_records_after_snapshot(self) -> None:
        """A resumed run repeats the steps since its snapshot, and must not log them twice."""
        with self.path.open("rb+") as file:
            size = 0
            with suppress(ValueError):  # A crash may have cut the last line short.
                for line in file:
                    if json.loads(line)["step"] > self.state.step:
                        break
                    size += len(line)
            file.truncate(size)


# The data sheets' dense 16-bit TFLOP/s, by words in the GPU's name. The first match counts.
PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
}


def peak_tokens_per_second(
    model: nn.Module, args: argparse.Namespace, device: torch.device
) -> float | None:
    """The job's throughput at a model FLOPs utilization (MFU) of 100%, if that is known."""
    if device.type != "cuda" or args.precision == "fp32":
        return None
    words = set(torch.cuda.get_device_name(device).replace("-", " ").split())
    for name, tflops in PEAK_TFLOPS.items():
        if words.issuperset(name.split()) and "MIG" not in words:  # MIG is a slice of a GPU.
            return dist.get_world_size() * tflops * 1e12 / flops_per_token(model, args)
    return None


def flops_per_token(model: nn.Module, args: argparse.Namespace) -> int:
    """Each weight costs 2 FLOPs in the forward pass and 4 in the backward pass, plus attention."""
    weights = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, nn.Linear))
    return 6 * weights + 12 * args.layers * args.context * args.width


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # Linux counts in KiB.


def log(message: str) -> None:
    if dist.get_rank() == 0:
        with suppress(BrokenPipeError):  # Ctrl-C also ends a `| tee`, and we still have to save.
            print(message, flush=True)


def log_placement(device: torch.device) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    rank = f"Rank {dist.get_rank()} of {dist.get_world_size()}"
    # One write, with its newline, so that the lines of different ranks cannot run together.
    print(f"{rank} on {socket.gethostname()}: {device}, {backend}\n", end="", flush=True)


# ----- Stopping on a signal -----------------------------------------------------------------------


class StopRequest:
    """Notes a stop signal. A rank that exited by itself would leave the others waiting for it."""

    def __init__(self) -> None:
        self.requested = False
        self.launcher_pid = os.getppid()

    def listen(self) -> None:
        """Call this when training starts. Until then a signal ends the job, and loses nothing."""
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(signum, self.handle_signal)

    def handle_signal(self, _signum: int, _frame: object) -> None:
        self.requested = True

    def requested_on_any_rank(self) -> bool:
        """Every rank must call this, and they all get the same answer."""
        # By default SIGUSR1 kills torchrun, which leaves this rank with another parent process.
        if dist.is_torchelastic_launched() and os.getppid() != self.launcher_pid:
            self.requested = True
        requests = torch.tensor(int(self.requested))
        dist.all_reduce(requests)
        return bool(requests)


# ----- Saving files safely ------------------------------------------------------------------------


def cpu_weights(model: nn.Module) -> dict[str, Tensor]:
    """Copy the state_dict to the CPU, so that it loads anywhere. Tied weights stay tied."""
    require_finite_weights(model)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=False)


def set_aside(out: Path, names: list[str]) -> None:
    """Rename model.pt to model.1.pt, and so on, with the first number that is free for all."""
    paths = [out / name for name in names]
    for number in itertools.count(1):
        new_paths = [path.with_suffix(f".{number}{path.suffix}") for path in paths]
        if not any(new_path.exists() for new_path in new_paths):
            break
    for path, new_path in zip(paths, new_paths):
        if path.exists():
            path.rename(new_path)
            log(f"Kept the earlier {path.name} as {new_path}")


def save_atomically(contents: Any, path: Path) -> None:
    with open_atomically(path) as file:
        torch.save(contents, file)


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Write to a temporary file and rename it, so that a crash never leaves half a file."""
    partial_path = path.with_name(f"{path.name}.partial")
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


@contextmanager
def lock_folder(out: Path) -> Iterator[None]:
    """Create the output folder, and keep other jobs out of it for as long as this one lives."""
    out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 10  # A killed job needs time to let go.
    with (out / ".lock").open("a") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise SystemExit(f"Another job is writing to {out}. Change --out.") from None
                time.sleep(0.1)
        yield


# ----- Refusing a damaged snapshot, or another run's ----------------------------------------------


def read_snapshot(path: Path) -> dict[str, Any]:
    snapshot = read_checkpoint(path)
    if snapshot.get("format") != SNAPSHOT_FORMAT or "step" not in snapshot:
        raise SystemExit(
            f"{path} is not in this script's format. If an earlier version of the template wrote "
            f"it, run `ddp-tutorial upgrade {path.parent}`. Otherwise change --out."
        )
    return snapshot


def read_checkpoint(path: Path) -> dict[str, Any]:
    require_intact(path)
    # With mmap, the ranks of a node share one copy of the file in memory.
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def require_intact(path: Path) -> None:
    """torch.save writes a zip archive with checksums, but torch.load does not verify them."""
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            # No checksum covers this field. If it marks a folder, torch leaves the tensor unfilled.
            has_folder = any(entry.external_attr & 0xFFFF for entry in archive.infolist())
            damaged = has_folder or archive.testzip() is not None
        except Exception:  # Which exception it is depends on where the damage lies.
            damaged = True
    if damaged:
        raise SystemExit(f"{path} is damaged. Restore it from a backup, or change --out.")


def require_same_settings(saved: dict[str, Any], current: dict[str, Any], path: Path) -> None:
    for name, value in current.items():
        if saved.get(name, value) != value:
            raise SystemExit(
                f"{path} is for a run whose {name} is {saved[name]}, not {value}. "
                "Match it, or change --out."
            )


def describe_run(checksum: int, optimizer: Optimizer, args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that a snapshot must match in order to be resumed."""
    settings = {
        "script": "train_lm.py",
        "text's checksum": checksum,
        "global batch size": global_batch_size(args),
    }
    for flag in ("context", "width", "layers", "heads", "steps", "lr", "warmup", "seed"):
        settings[f"--{flag}"] = vars(args)[flag]
    return settings | describe_optimizer(optimizer, args)


def describe_optimizer(optimizer: Optimizer, args: argparse.Namespace) -> dict[str, Any]:
    """Loading a snapshot would silently undo an edit to any of these hyperparameters."""
    settings = {"--precision": args.precision, "optimizer": type(optimizer).__name__}
    for name in optimizer.defaults:
        settings[name] = ", ".join(str(group[name]) for group in optimizer.param_groups)
    return settings


# ----- Refusing NaN and inf -----------------------------------------------------------------------


def require_finite(value: float, name: str) -> float:
    if not math.isfinite(value):
        raise SystemExit(f"The {name} is {value}. Lower --lr, or look for NaN or inf in the data.")
    return value


def require_finite_weights(model: nn.Module) -> None:
    """The last update can spoil the weights although every loss so far was finite."""
    # An attention mask may rightly hold -inf, so the buffers' negative values are not checked.
    buffers = [buffer.clamp(min=0) for buffer in model.buffers() if buffer.is_floating_point()]
    require_finite_tensors([*model.parameters(), *buffers])


def require_finite_tensors(tensors: list[Tensor]) -> None:
    if sum((~tensor.isfinite()).sum() for tensor in tensors) > 0:
        raise SystemExit("Training has produced NaN or inf, which was not saved. Lower --lr.")


def require_finite_optimizer(optimizer: Optimizer) -> None:
    values = [value for state in optimizer.state.values() for value in state.values()]
    require_finite_tensors([value for value in values if isinstance(value, Tensor)])


def require_finite_gradients(scaler: GradScaler) -> None:
    """The scaler skips a step with NaN gradients and halves its scale, even if it is every step."""
    if scaler.get_scale() < 0.001:
        raise SystemExit("The gradients are always NaN or inf. Lower --lr, or change --precision.")


# ----- Refusing nodes that differ -----------------------------------------------------------------


@contextmanager
def require_same_device_type(device: torch.device) -> Iterator[None]:
    """Stop the job if only some nodes have GPUs. NCCL and gloo would wait for each other."""
    store, rank, world_size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    store.set(f"device type {rank}", device.type)
    types = store.multi_get([f"device type {peer}" for peer in range(world_size)])
    if len(set(types)) > 1:
        raise SystemExit(
            f"Rank {types.index(b'cpu')} has no GPU, but other ranks do. "
            "Check nvidia-smi on its node, or use --device cpu on every node."
        )
    yield  # Rank 0 may be hosting the store, so keep it open while the ranks connect.


def check_ranks_agree(args: argparse.Namespace, settings: dict[str, Any]) -> None:
    """Stop the job if the nodes differ in a way that would silently spoil it, or make it hang."""
    numbers = {name: value for name, value in vars(args).items() if isinstance(value, int | float)}
    all_values = gather_from_ranks(settings | numbers)
    for rank, other_values in enumerate(all_values):
        for name, expected in all_values[0].items():
            if other_values.get(name) != expected:
                raise SystemExit(
                    f"The ranks disagree on {name}: rank 0 has {expected}, and rank {rank} has "
                    f"{other_values.get(name)}. Give every node the same flags and data."
                )


# ----- Small helpers ------------------------------------------------------------------------------


def tune_for_cpu() -> None:
    # Sharp attention produces denormal numbers, which make a CPU several times slower.
    torch.set_flush_denormal(True)
    if sys.platform == "linux":
        # Keep freed memory, as torch does on a GPU, or every step faults it in again.
        m_trim_threshold, m_mmap_threshold = -1, -3  # These are from glibc's malloc.h.
        ctypes.CDLL(None).mallopt(m_trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 2**30)


def autocast(precision: str, device: torch.device) -> torch.autocast:
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype=dtype, enabled=precision != "fp32")


def gather_from_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


if __name__ == "__main__":
    main()
