"""Train a language model with DDP. After a kill or a signal, run the same command again.

One GPU:    python train_lm.py --text book.txt --precision bf16
One node:   torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 train_lm.py
Two nodes:  on each, with N = 0 or 1, node 0's address as NODE_0, and the same text and flags:
    torchrun --nnodes=2 --nproc-per-node=2 --node-rank=N --master-addr=NODE_0 train_lm.py
A step has --batch-size x --accumulate documents on each rank, each of up to --context tokens.
SIGTERM and SIGUSR1 save a snapshot. On 1 or 2 ranks, a resumed run equals an uninterrupted one.

Left out: text larger than memory, packing short documents together, and a test during training.
"""

import argparse
import itertools
import math
import os
import re
import signal
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.nn  # Before any group exists, or gloo can crash as Python exits.
from torch import nn
from torch.distributed.elastic.multiprocessing.errors import record
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def build_model(args):
    """Replace with your own: any module that scores, at each place, the token that comes next."""
    # For a Hugging Face causal model, use these lines and build_tokenizer's, and a lower --lr.
    # assert build_tokenizer()[0] is not str.encode, "Swap the tokenizer too."
    # from transformers import AutoModelForCausalLM
    # model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    # model.register_forward_hook(lambda _model, _inputs, output: output.logits)
    # return model  # It comes with dropout switched off. For dropout, return model.train().
    return GPT(256, args.context, args.width, args.layers, args.heads)


def build_data(args):
    """Training and test documents, as tuples of tokens. In the text, a blank line ends each."""
    try:
        text = args.text.read_text("utf-8-sig") if args.text else "\n\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {args.text}: {error}. Give a text file in UTF-8.") from None
    encode, _, boundary = build_tokenizer()
    train_set, test_set = [], []
    for paragraph in filter(str.strip, re.split(r"\n\s*\n", text)):
        tokens = (boundary, *encode(paragraph.strip("\n")), boundary)
        for start in range(0, len(tokens) - 1, args.context):  # A long one becomes several.
            document = tokens[start : start + args.context + 1]
            # Numbers hash alike in every process, and a repeated document stays on one side.
            (test_set if hash(document) % 20 == 0 else train_set).append(document)
    return train_set, test_set


def build_tokenizer():
    """Returns encode, decode, and the token that stands between documents. Ours are bytes."""
    # from transformers import AutoTokenizer
    # tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    # encode = lambda text: tokenizer.encode(text, add_special_tokens=False)
    # return encode, tokenizer.decode, tokenizer.eos_token_id
    return str.encode, lambda tokens: bytes(tokens).decode(errors="replace"), 0


def parse_args(argv):
    parser = argparse.ArgumentParser()
    parser.add_argument("--text", type=Path, help="by default, Python's own help topics")
    sizes = {"--context": 64, "--width": 64, "--layers": 2, "--heads": 4}
    counts = {"--steps": 500, "--batch-size": 16, "--accumulate": 1, "--save-every": 500}
    for flag, default in (sizes | counts).items():
        parser.add_argument(flag, type=int, default=default, help=f"by default, {default}")
    parser.add_argument("--lr", type=float, default=0.01, help="the highest rate")
    parser.add_argument("--warmup", type=int, default=30, help="steps")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default="runs/train_lm")
    args = parser.parse_args(argv)
    for flag in sizes | counts:
        if vars(args)[flag.removeprefix("--").replace("-", "_")] < 1:
            parser.error(f"{flag} must be 1 or more.")
    return args


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        if width % heads:
            raise SystemExit(f"A width of {width} cannot be shared by {heads} heads. Change one.")
        self.heads = heads
        self.ask = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.merge = nn.Linear(width, width)
        layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *layers)

    def forward(self, x):  # (document, place, width)
        query, key, value = self.ask(x).unflatten(2, (3, self.heads, -1)).transpose(1, 3).unbind(2)
        heard = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(heard.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocabulary, context, width, layers, heads):
        super().__init__()
        self.tokens = nn.Parameter(0.3 * torch.randn(vocabulary, width))
        self.places = nn.Parameter(0.3 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.score = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, inputs):
        x = nn.functional.embedding(inputs, self.tokens) + self.places[: inputs.shape[1]]
        return self.score(self.blocks(x))


def join_group():
    """Meet the other ranks, and return this rank's device."""
    timeout = timedelta(minutes=10)  # How long a rank waits for the others before it raises.
    if "WORLD_SIZE" in os.environ:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    else:  # Started with plain python: a job of one rank.
        store, rank, size = dist.HashStore(), 0, 1
    # torchrun keeps its store across restarts. A new prefix hides the dead ranks' addresses.
    board = dist.PrefixStore(f"start {store.add('starts', 0)}", store)
    store.delete_key("exception_dump")  # A dead attempt's alarm, on which NCCL would end this one.
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    board.set(f"gpu {rank}", str(gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    device, backend = torch.device("cpu"), "gloo"
    if b"False" not in board.multi_get([f"gpu {peer}" for peer in range(size)]):  # Waits for all.
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus), "nccl"
        torch.cuda.set_device(device)
    place = {"rank": rank, "world_size": size, "device_id": device if backend == "nccl" else None}
    dist.init_process_group(backend, store=board, timeout=timeout, **place)
    store.add("starts", 1)  # Every rank has read the old number by now.
    print(f"Rank {rank} of {size} on {os.uname().nodename}: {device}, {backend}\n", end="")
    return device


def my_batches(train_set, args):
    """This rank's documents for each step, epoch after epoch."""
    sampler = DistributedSampler(train_set, seed=args.seed, drop_last=True)
    options = {"drop_last": True, "collate_fn": list, "generator": torch.Generator()}
    loader = DataLoader(train_set, args.batch_size * args.accumulate, sampler=sampler, **options)
    if len(loader) == 0:
        raise SystemExit(f"{len(train_set)} documents do not fill one step. Lower --batch-size.")
    for epoch in itertools.count():
        sampler.set_epoch(epoch)  # Or every epoch has the same order.
        yield from loader


def summed_loss(model, documents, precision, device):
    rows = [torch.tensor(document) for document in documents]
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100).to(device)
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    with torch.autocast(device.type, dtype, enabled=precision != "fp32"):
        scores = model(tokens[:, :-1].clamp(min=0)).flatten(0, 1)
    # cross_entropy passes over a target of -100.
    return nn.functional.cross_entropy(scores.float(), tokens[:, 1:].flatten(), reduction="sum")


def count_tokens(documents):
    return sum(len(document) - 1 for document in documents)  # The first is never a target.


def build_parts(args, device):
    model = build_model(args).to(device)
    matrices = [weight for weight in model.parameters() if weight.dim() > 1]
    vectors = [weight for weight in model.parameters() if weight.dim() <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
    return {"model": model, "optimizer": optimizer, "scaler": scaler}


def learning_rate(step, args):
    if step < args.warmup:
        return args.lr * (step + 1) / args.warmup
    progress = (step - args.warmup) / (args.steps - args.warmup)
    return args.lr * (0.55 + 0.45 * math.cos(math.pi * progress))  # Down to a tenth.


def train_step(ddp_model, parts, documents, step, args, device):
    """Returns this rank's part of the mean loss. The ranks' parts add up to it."""
    optimizer, scaler = parts["optimizer"], parts["scaler"]
    for group in optimizer.param_groups:
        group["lr"] = learning_rate(step, args)
    optimizer.zero_grad()
    (all_tokens,) = sum_over_ranks([count_tokens(documents)], device)
    my_part = 0.0
    for number in range(args.accumulate):
        piece = documents[number :: args.accumulate]
        with ddp_model.no_sync() if number + 1 < args.accumulate else nullcontext():
            loss = summed_loss(ddp_model, piece, args.precision, device) / all_tokens
            # DDP will divide by the world size, but we have divided by all that we should.
            scaler.scale(loss * dist.get_world_size()).backward()
        my_part += loss.detach()
    scaler.unscale_(optimizer)
    # With fp16 an overflow is routine, and the scaler skips the step. Otherwise it ends the job.
    nn.utils.clip_grad_norm_(ddp_model.parameters(), 1, error_if_nonfinite=not scaler.is_enabled())
    scaler.step(optimizer)
    scaler.update()
    return my_part.item()


def train(args, device):
    rank, size = dist.get_rank(), dist.get_world_size()
    stop_signals = []  # A handler only takes note: a rank that left alone would strand the rest.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _frame: stop_signals.append(number))
    torch.manual_seed(args.seed)
    train_set, test_set = build_data(args)
    parts = build_parts(args, device)
    ddp_model = DistributedDataParallel(parts["model"])
    ddp_model = torch.compile(ddp_model) if args.compile else ddp_model

    fixed = ("context", "width", "layers", "heads", "steps", "lr", "warmup", "precision", "seed")
    settings = {name: vars(args)[name] for name in fixed} | {"text": hash(tuple(train_set))}
    settings |= {"global batch": args.batch_size * args.accumulate * size, "format": 1}
    mine = settings | {"save every": args.save_every, "batch size": args.batch_size}
    if any(theirs != mine for theirs in from_all_ranks(mine)):
        raise SystemExit(f"Rank {rank} has {mine}. Give all ranks the same text and flags.")
    path = args.out / "snapshot.pt"
    first_step = load_snapshot(path, parts, settings)

    batches = itertools.islice(my_batches(train_set, args), first_step, args.steps)
    for step, documents in enumerate(batches, start=first_step):
        # Noise that depends only on the step and the rank leaves no generator to be saved.
        torch.manual_seed(hash((args.seed, step, rank)))
        my_part = train_step(ddp_model, parts, documents, step, args, device)
        loss, stop = sum_over_ranks([my_part, len(stop_signals)], device)
        if rank == 0 and step % 100 == 0:
            print(f"Step {step} | Loss: {loss:.4f}")
        if stop or (step + 1) % args.save_every == 0 or step + 1 == args.steps:
            save_snapshot(path, parts, settings, step + 1)
        if stop:
            return False

    loss, tokens = evaluate(parts["model"], test_set, args, device)
    if rank == 0:
        save_atomically(parts["model"].cpu().state_dict(), args.out / "model.pt")
        print(f"Test loss: {loss:.4f} ({tokens:.0f} tokens)")
    return True


@torch.no_grad()
def evaluate(model, test_set, args, device):
    """The mean loss of a token, and their number. Every rank calls it, with the bare model."""
    model.eval()  # If you train on afterwards, call model.train() first.
    mine = test_set[dist.get_rank() :: dist.get_world_size()]
    batches = DataLoader(mine, args.batch_size, collate_fn=list)
    loss = sum(summed_loss(model, batch, args.precision, device).item() for batch in batches)
    loss, tokens = sum_over_ranks([loss, count_tokens(mine)], device)
    return loss / tokens if tokens else math.nan, tokens


def save_snapshot(path, parts, settings, steps_done):
    if dist.get_rank() == 0:
        snapshot = {name: part.state_dict() for name, part in parts.items()}
        save_atomically(snapshot | {"settings": settings, "step": steps_done}, path)
    dist.barrier()  # Nobody exits before the file is whole.


def load_snapshot(path, parts, settings):
    """Restore `parts` from the newest snapshot that any rank sees. Returns the steps done."""
    snapshot = torch.load(path, map_location="cpu", weights_only=True) if path.exists() else {}
    steps, parcel = from_all_ranks(snapshot.get("step", 0) if snapshot else -1), [snapshot]
    dist.broadcast_object_list(parcel, src=steps.index(max(steps)))
    if not (snapshot := parcel[0]):
        return 0
    if (saved := snapshot.get("settings")) != settings:
        raise SystemExit(f"{path} is for {saved}, not {settings}. Match it, or change --out.")
    for name, part in parts.items():
        part.load_state_dict(snapshot[name])
    if dist.get_rank() == 0:
        print(f"Resuming from {path} at step {snapshot['step']}, with its optimizer")
    return snapshot["step"]


def save_atomically(contents, path):
    with open(f"{path}.partial", "wb") as file:
        torch.save(contents, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(f"{path}.partial", path)  # A crash leaves the whole old file, or the whole new one.


def sum_over_ranks(numbers, device):
    totals = torch.tensor(numbers, dtype=torch.float64, device=device)
    dist.all_reduce(totals)
    return totals.tolist()


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@record  # torchrun's last words then show the traceback of the rank that failed first.
def main(argv=None):
    args = parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)  # Now, so that a bad path costs no training.
    finished = train(args, join_group())
    dist.destroy_process_group()  # After train() has let go of DDP, or gloo can hang at exit.
    if not finished:  # Exit with an error, or a cluster would think that the job is done.
        raise SystemExit("Stopped by a signal, and saved. Run the same command to carry on.")


if __name__ == "__main__":
    main()
