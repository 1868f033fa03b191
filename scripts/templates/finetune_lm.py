"""Fine-tune a Hugging Face language model on chats with DDP. To resume, run the same command again.

One GPU:
    python finetune_lm.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl \\
        --precision bf16
One node, with a rank for each GPU:
    torchrun --standalone --nproc-per-node=gpu finetune_lm.py --model NAME_OR_FOLDER \\
        --data chats.jsonl --epochs 3 --batch-size 8 --lr 2e-5 --precision bf16 --out runs/chat
Two nodes (run this on each, with N = 0 or 1, and node 0's address as NODE_0):
    torchrun --nnodes=2 --nproc-per-node=gpu --node-rank=N --master-addr=NODE_0 \\
        finetune_lm.py --model NAME_OR_FOLDER --data chats.jsonl --precision bf16
Two ranks on a laptop:
    torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 finetune_lm.py \\
        --model NAME_OR_FOLDER --data chats.jsonl --device cpu

Each line of --data has one of these two forms. The loss is on the assistant's tokens only.
    {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]}
    {"prompt": "Hi", "completion": "Hello!"}

Ctrl-C, SIGTERM and SIGUSR1 save a snapshot and stop the job. The folder --out receives:
    snapshot.pt    everything that is needed to resume
    model/         the final model and its tokenizer, for from_pretrained
    metrics.jsonl  the loss, learning rate, throughput and peak memory

If a GPU runs out of memory, halve --batch-size and double --accumulate, which gives the same run.
Then try --activation-checkpointing, and then LoRA, which build_model() shows.

Read "Your part" and "Training" first, and then "Chats and their labels" and "Batching". The later
sections are plumbing and safeguards.

If the nodes cannot connect, set GLOO_SOCKET_IFNAME to their network interface, such as eth0.
Left out: evaluation on held-out chats, and models too large for one GPU.
"""

from __future__ import annotations

import argparse
import fcntl
import itertools
import json
import math
import os
import re
import resource
import shutil
import signal
import socket
import sys
import time
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported before any process group exists, or gloo can crash at exit.
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed.elastic.multiprocessing.errors import record
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.optim import Optimizer

# ----- Your part ----------------------------------------------------------------------------------


def build_model(args: argparse.Namespace) -> Any:
    config = load_pretrained(transformers.AutoConfig, args.model)
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:  # It could see its own labels.
        raise SystemExit(f"{args.model} is not a causal language model. Give another --model.")
    # Dropout's masks would make the run depend on how a batch is split. Few recent models use it.
    text_config = config.get_text_config()
    for name, value in text_config.to_dict().items():
        if isinstance(value, float) and name.endswith(("dropout", "pdrop", "layerdrop")):
            setattr(text_config, name, 0.0)
    model = load_pretrained(
        transformers.AutoModelForCausalLM,
        args.model,
        config=config,
        dtype=torch.float32,  # Under any --precision, or small updates would be rounded away.
        use_kernels=False,  # On a GPU it would otherwise download code from the Hub, and run it.
    )
    if args.activation_checkpointing:  # transformers has renamed this method.
        enable = getattr(model, "activation_checkpointing_enable", None)
        enable = enable or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})  # The older, reentrant kind often conflicts with DDP.
    # For LoRA, install peft, try --lr 2e-4, and use these lines. model/ then holds the adapter.
    # from peft import LoraConfig, get_peft_model
    # lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    # model = get_peft_model(model, lora)
    return model


PLAIN_CHAT_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


def build_tokenizer(args: argparse.Namespace) -> Any:
    tokenizer = load_pretrained(transformers.AutoTokenizer, args.model)
    # transformers makes up an empty tokenizer for a folder that has none.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise SystemExit(f"{args.model} has no fast tokenizer. Give a model with a tokenizer.json.")
    if not tokenizer.chat_template:
        log(f'{args.model} has no chat template, so "User: ... Assistant: ..." is used.')
        tokenizer.chat_template = PLAIN_CHAT_TEMPLATE
    return tokenizer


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


IGNORE_INDEX = -100  # A token with this label is not in the loss.


def compute_loss(model: nn.Module, input_ids: Tensor, labels: Tensor) -> Tensor:
    """Return the sum of the labelled tokens' losses. The model's own loss would be their mean."""
    # The padding is on the right, where causal attention hides it, so no attention mask is needed.
    # The logits at each position predict the label at the next one.
    logits = model(input_ids=input_ids[:, :-1]).logits
    targets = labels[:, 1:]
    return F.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORE_INDEX, reduction="sum"
    )


# ----- Flags --------------------------------------------------------------------------------------


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True, help="a Hugging Face model's name or folder")
    parser.add_argument("--data", type=Path, required=True, help="a JSONL file of chats")
    parser.add_argument("--epochs", type=positive_int, default=3)
    parser.add_argument("--batch-size", type=positive_int, default=8, help="per micro-batch")
    parser.add_argument("--accumulate", type=positive_int, default=1, help="micro-batches per rank")
    parser.add_argument("--lr", type=float, default=2e-5, help="the peak learning rate")
    parser.add_argument("--warmup", type=int, help="in steps; by default a twentieth of the run")
    parser.add_argument("--max-length", type=positive_int, default=2048, help="in tokens")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default="runs/finetune_lm", help="the run's folder")
    parser.add_argument("--log-every", type=positive_int, default=10, help="in steps")
    parser.add_argument("--save-every", type=positive_int, default=500, help="in steps")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--activation-checkpointing", action="store_true", help="to save memory")
    args = parser.parse_args(argv)
    if Path(args.model).resolve() == (args.out / "model").resolve():
        parser.error("--model is the folder that this run would write. Change --out.")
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
    tokenizer = build_tokenizer(args)
    samples = load_samples(tokenizer, args)
    batches = plan_batches(samples, global_batch_size(args), args.epochs, args.seed)
    args.steps = len(batches)
    if args.warmup is None:
        args.warmup = args.steps // 20
    log(f"{args.epochs} epochs make {args.steps:,} steps of {global_batch_size(args)} samples.")
    torch.manual_seed(args.seed)
    model = build_model(args).to(device).train()
    optimizer = build_optimizer(model, args)
    scaler = GradScaler(device.type, enabled=args.precision == "fp16")
    settings = describe_run(samples, tokenizer, optimizer, args)
    check_ranks_agree(args, settings)
    # Text does not reach a multimodal model's vision encoder, and DDP must not wait for it.
    is_multimodal = model.config.get_text_config() is not model.config
    ddp_model = wrap_in_ddp(model, find_unused_parameters=is_multimodal)

    # Resume, if --out has a snapshot of this same run.
    state = TrainState(model, optimizer, scaler, device, settings)
    if load_snapshot(state, args.out):
        warm_up_ddp(ddp_model, device)
    elif dist.get_rank() == 0:  # Any results in the folder are another run's, so set them aside.
        set_aside(args.out, ["model", "metrics.jsonl"])
    if has_finished(state, args.steps, args.out / "model"):
        return True

    logger = MetricsLogger(state, args.out)
    stop.listen()
    for global_batch in logger.time_loading(batches[state.step :]):
        seed_step(args.seed, state.step)
        loss = train_step(ddp_model, global_batch, state, args)
        state.step += 1
        logger.add_step(loss, sum(len(sample.input_ids) for sample in local_share(global_batch)))

        # These calls communicate, so do not put them under `if rank == 0`.
        stopping = stop.requested_on_any_rank()
        saving = stopping or state.step % args.save_every == 0 or state.step == args.steps
        if saving or state.step == 1 or state.step % args.log_every == 0:
            logger.reduce_and_log()  # It exits if the loss is NaN, so that NaN is never saved.
        if saving:
            save_snapshot(state, args.out)
        if stopping:
            return False

    if dist.get_rank() == 0:
        save_model(model, tokenizer, args.out / "model")
    return True


def train_step(
    ddp_model: nn.Module, global_batch: list[Sample], state: TrainState, args: argparse.Namespace
) -> Tensor:
    """Take one optimizer step. The mean of what the ranks return is the loss per labelled token."""
    # Every rank knows the whole global batch, so counting its tokens needs no all-reduce.
    global_tokens = sum(count_labels(sample) for sample in global_batch)
    micro_batches = split_into_micro_batches(global_batch, args.batch_size)
    local_loss = torch.zeros((), device=state.device)
    for micro_step, micro_batch in enumerate(micro_batches):
        input_ids, labels = collate(micro_batch, state.device)
        is_last = micro_step == len(micro_batches) - 1
        with sync_gradients(ddp_model, enabled=is_last):
            with autocast(args.precision, state.device):
                loss = compute_loss(ddp_model, input_ids, labels) / global_tokens
            # Undo DDP's averaging, because the loss is already divided by the global token count.
            loss = loss * dist.get_world_size()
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


# ----- Chats and their labels ---------------------------------------------------------------------


class Sample(NamedTuple):
    """The labels are the input_ids, with IGNORE_INDEX wherever the assistant is not speaking."""

    input_ids: Tensor
    labels: Tensor


def encode_chat(tokenizer: Any, chat: dict[str, Any]) -> list[Sample]:
    """Return the chat as samples. Most chat templates give one, and a chat with no answer none."""
    samples = []
    for text, answers in render_chat(tokenizer, chat):
        # The chat template has already added the special tokens.
        encoding = tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        input_ids = torch.tensor(encoding["input_ids"])
        token_ends = torch.tensor([end for _, end in encoding["offset_mapping"]])
        in_answer = torch.zeros(len(input_ids), dtype=torch.bool)
        for start, end in answers:
            in_answer |= (start < token_ends) & (token_ends <= end)
        sample = Sample(input_ids, torch.where(in_answer, input_ids, IGNORE_INDEX))
        if count_labels(sample) > 0:
            samples.append(sample)
    return samples


class ChatText(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # The start and end of each, in characters.


def render_chat(tokenizer: Any, chat: dict[str, Any]) -> list[ChatText]:
    """Apply the chat template, and find the answers in the result.

    An answer is what an assistant's message adds to the prompt before it, its end token included.
    Some templates rewrite the earlier turns as a chat grows. The next answer then starts a new
    text, so that each is learned after the prompt that the model would really be given.
    """
    messages = chat["messages"]
    render = partial(tokenizer.apply_chat_template, tools=chat.get("tools"), tokenize=False)
    texts: list[ChatText] = []
    for index, message in enumerate(messages):
        if index == 0 or not is_answer(message):  # An opening greeting has no prompt to answer.
            continue
        prompt = render(messages[:index], add_generation_prompt=True)
        text = render(messages[: index + 1])
        start = len(prompt)
        if not text.startswith(prompt):
            # A reasoning model's prompt can end in "<think>", which a plain answer lacks.
            start = len(os.path.commonprefix([prompt, text]))
            if start < len(os.path.commonprefix([prompt, render(messages[:index])])):
                raise ValueError(f"the chat template changes the prompt. {SET_A_TEMPLATE}")
        require_whole_answer(message, text[start:])
        answers = [(start, len(text))]
        if texts and text[:start].startswith(texts[-1].text):
            answers = texts.pop().answers + answers
        texts.append(ChatText(text, answers))
    return texts


SET_A_TEMPLATE = "Set another tokenizer.chat_template in build_tokenizer()"


def require_whole_answer(message: dict[str, Any], rendered: str) -> None:
    """Some templates ignore tool calls or reasoning, and the model would learn to say nothing."""
    if calls := message.get("tool_calls"):
        words = [call.get("function", call)["name"] for call in calls]
    else:
        words = re.findall(r"\w+", message["content"])
    for word in set(words):
        if word not in rendered:
            raise ValueError(f"the chat template drops {word!r} from the answer. {SET_A_TEMPLATE}")


def is_answer(message: dict[str, Any]) -> bool:
    """In OpenAI's format, a weight of 0 marks a message that must not be learned."""
    says_something = bool(message.get("tool_calls") or (message.get("content") or "").strip())
    return message["role"] == "assistant" and says_something and message.get("weight") != 0


def count_labels(sample: Sample) -> int:
    return int((sample.labels[1:] != IGNORE_INDEX).sum())  # Nothing predicts the first token.


def load_samples(tokenizer: Any, args: argparse.Namespace) -> list[Sample]:
    """Read --data, and report each chat that is left out."""
    config = load_pretrained(transformers.AutoConfig, args.model).get_text_config()
    max_length = min(args.max_length, getattr(config, "max_position_embeddings", args.max_length))
    limit = "--max-length" if max_length == args.max_length else "the model's context"
    log(f"Tokenizing {args.data}")
    samples = []
    chats = 0
    unanswered_lines = []
    long_lines = []
    for number, line in read_lines(args.data):
        try:
            encoded = encode_chat(tokenizer, parse_chat(line))
        except Exception as error:  # A chat template can raise any error on a chat that it rejects.
            raise SystemExit(f"Cannot use line {number} of {args.data}: {error}.") from None
        chats += 1
        if not encoded:
            unanswered_lines.append(number)
        elif max(len(sample.input_ids) for sample in encoded) > max_length:
            long_lines.append(number)  # Truncating it would cut off an answer and its end token.
        else:
            samples += encoded

    log(f"Found {chats:,} chats in {args.data}.")
    report_skipped(unanswered_lines, "with no answer from the assistant")
    report_skipped(long_lines, f"too long for {limit}, which is {max_length:,} tokens")
    if not samples:
        raise SystemExit(f"{args.data} has no chat that has an answer and is short enough.")
    tokens = sum(len(sample.input_ids) for sample in samples)
    labelled = sum(count_labels(sample) for sample in samples)
    log(f"Training on {len(samples):,} samples of {tokens:,} tokens, with {labelled:,} labelled.")
    return samples


def report_skipped(line_numbers: list[int], reason: str) -> None:
    if line_numbers:
        first_lines = ", ".join(f"line {number}" for number in line_numbers[:5])
        more = ", ..." if len(line_numbers) > 5 else ""
        log(f"Skipped {len(line_numbers):,} {reason} ({first_lines}{more}).")


MAX_LINE = 2**24  # In characters. A file with no line breaks must not fill the memory.


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), start=1):
                if not line.isspace():
                    yield number, line
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}. Give --data a file.") from None
    except UnicodeDecodeError:
        raise SystemExit(f"{path} is not UTF-8 text. Decompress it, or save it as UTF-8.") from None


ROLES = ("system", "developer", "user", "assistant", "tool")


def parse_chat(line: str) -> dict[str, Any]:
    """Return a line's chat in the "messages" form, or raise ValueError."""
    if len(line) == MAX_LINE:
        raise ValueError(f"it has over {MAX_LINE:,} characters. Put each chat on its own line")
    try:
        chat = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it must be one whole JSON object ({error.msg})") from None
    if not isinstance(chat, dict):
        raise ValueError("it must be one JSON object. Put each chat on its own line")
    if chat.get("messages") is None:
        if not isinstance(chat.get("prompt"), str) or not isinstance(chat.get("completion"), str):
            raise ValueError('it needs "messages", or the strings "prompt" and "completion"')
        chat["messages"] = [
            {"role": "user", "content": chat["prompt"]},
            {"role": "assistant", "content": chat["completion"]},
        ]
        if chat.get("system"):
            chat["messages"].insert(0, {"role": "system", "content": chat["system"]})
    if not isinstance(chat["messages"], list):
        raise ValueError('"messages" must be a list')
    for message in chat["messages"]:
        role = message.get("role") if isinstance(message, dict) else None
        if role not in ROLES:
            raise ValueError(f'each message needs a "role" out of {ROLES}, and one has {role!r}')
        if message.get("tool_calls") and message.get("content") is None:
            message["content"] = ""
        if not isinstance(message.get("content"), str):
            raise ValueError('each message needs a "content" that is a string')
    return chat


# ----- Batching -----------------------------------------------------------------------------------


BATCHES_PER_GROUP = 50


def plan_batches(samples: list[Sample], size: int, epochs: int, seed: int) -> list[list[Sample]]:
    """Return the global batch of every step. Each epoch has every sample exactly once.

    Sorting random groups by length puts samples of similar length together, which saves padding.
    """
    generator = torch.Generator().manual_seed(seed)
    plan = []
    for _ in range(epochs):
        batches = []
        for group in chunks(shuffled(samples, generator), size * BATCHES_PER_GROUP):
            group.sort(key=lambda sample: len(sample.input_ids), reverse=True)
            batches += chunks(group, size)
        plan += shuffled(batches, generator)
    # Start with the longest batch, so that a job that will run out of memory does so at once.
    longest = max(range(len(batches)), key=lambda step: len(plan[step][0].input_ids))
    plan[0], plan[longest] = plan[longest], plan[0]
    return plan


def local_share(global_batch: list[Sample]) -> list[Sample]:
    return global_batch[dist.get_rank() :: dist.get_world_size()]


def split_into_micro_batches(global_batch: list[Sample], batch_size: int) -> list[list[Sample]]:
    samples = local_share(global_batch)
    if not samples:  # A short batch can leave a rank nothing, but it must join DDP's all-reduce.
        input_ids = global_batch[0].input_ids[:2]
        samples = [Sample(input_ids, torch.full_like(input_ids, IGNORE_INDEX))]
    return chunks(samples, batch_size)


def collate(samples: list[Sample], device: torch.device) -> tuple[Tensor, Tensor]:
    """Pad on the right. Any token will do, so the tokenizer needs no padding token of its own."""
    input_ids = pad_sequence([sample.input_ids for sample in samples], batch_first=True)
    labels = pad_sequence(
        [sample.labels for sample in samples], batch_first=True, padding_value=IGNORE_INDEX
    )
    if device.type == "cuda":  # A copy from pinned memory does not make the CPU wait for the GPU.
        input_ids = input_ids.pin_memory()
        labels = labels.pin_memory()
    return input_ids.to(device, non_blocking=True), labels.to(device, non_blocking=True)


def global_batch_size(args: argparse.Namespace) -> int:
    return args.batch_size * args.accumulate * dist.get_world_size()


def shuffled(items: list[Any], generator: torch.Generator) -> list[Any]:
    return [items[index] for index in torch.randperm(len(items), generator=generator).tolist()]


def chunks(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


# ----- Loading and saving the model ---------------------------------------------------------------


def load_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    """The ranks can all call this at once, because the Hub's client locks what it downloads."""
    try:
        return auto_class.from_pretrained(name, **options)
    except Exception as error:  # Which exception it is depends on the file that is wrong.
        reason = str(error).strip().partition("\n")[0]
        raise SystemExit(
            f"Cannot load --model {name}: {reason}\n"
            "Give a folder that has config.json, the weights and a tokenizer, or a name on the "
            "Hub. For a gated or private model, run `hf auth login` first."
        ) from None


def save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """Save to a temporary folder and rename it, so that a crash never leaves half a model."""
    partial_folder = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial_folder, ignore_errors=True)
    model.save_pretrained(partial_folder)
    tokenizer.save_pretrained(partial_folder)
    set_aside(folder.parent, [folder.name])
    partial_folder.rename(folder)
    log(f"Saved the model and its tokenizer in {folder}")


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

    def state_dict(self) -> dict[str, Any]:
        # Frozen weights are loaded from --model again, which keeps LoRA's snapshots small.
        parameters = self.model.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in parameters if not parameter.requires_grad}
        weights = self.model.state_dict()
        return {
            "format": SNAPSHOT_FORMAT,
            "saved_at": time.time(),
            "settings": self.settings,
            "model": {name: weights[name] for name in weights if name not in frozen},
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "step": self.step,
        }

    def load_state_dict(self, snapshot: dict[str, Any]) -> None:
        self.model.load_state_dict(self.model.state_dict() | snapshot["model"])
        self.optimizer.load_state_dict(snapshot["optimizer"])
        self.scaler.load_state_dict(snapshot["scaler"])
        self.step = snapshot["step"]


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


def warm_up_ddp(ddp_model: nn.Module, device: torch.device) -> None:
    """Run a throwaway backward pass, so that the next step is rounded as in the original run.

    DDP regroups the gradients after its first backward pass, which changes the order of the sums.
    """
    if dist.get_world_size() > 2:  # With two ranks, the order makes no difference.
        tokens = torch.zeros(1, 3, dtype=torch.long, device=device)
        compute_loss(ddp_model, tokens, tokens).backward()
        ddp_model.zero_grad()


# ----- Setting up the process group ---------------------------------------------------------------


@record  # If a rank fails, torchrun's final report shows its traceback.
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    if os.environ.get("RANK", "0") != "0":
        transformers.logging.disable_progress_bar()
    run_training(args, choose_device(args.device))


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


def describe_run(
    samples: list[Sample], tokenizer: Any, optimizer: Optimizer, args: argparse.Namespace
) -> dict[str, Any]:
    """Return the settings that a snapshot must match in order to be resumed."""
    # The prompts' tokens are left out, because some chat templates put today's date in them.
    checksum = 0
    for _, line in read_lines(args.data):
        checksum = zlib.crc32(line.strip().encode(), checksum)
    for sample in samples:
        labels = sample.labels[sample.labels != IGNORE_INDEX]
        checksum = zlib.crc32(labels.numpy().tobytes(), checksum)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    settings = {
        "script": "finetune_lm.py",
        "--model": args.model.rstrip("/"),
        "number of trained weights": sum(parameter.numel() for parameter in parameters),
        "samples' checksum": checksum,
        "chat template's checksum": zlib.crc32(str(tokenizer.chat_template).encode()),
        "global batch size": global_batch_size(args),
    }
    for flag in ("epochs", "lr", "warmup", "seed"):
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


def autocast(precision: str, device: torch.device) -> torch.autocast:
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype=dtype, enabled=precision != "fp32")


def gather_from_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


if __name__ == "__main__":
    main()
