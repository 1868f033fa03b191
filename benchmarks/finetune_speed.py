"""finetune_lm.py against the Hugging Face Trainer, on one GPU if there is one, or on the CPU.

python benchmarks/finetune_speed.py [ROUNDS]

In each round, every contender trains the same Llama on the same chats for one epoch. The model has
random weights, so nothing is downloaded. The clock runs from the first forward pass to the last
optimizer step, and padding does not count as tokens.
"""

import importlib.util
import itertools
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

# The Trainer would spread a batch over all the GPUs that it sees.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
# On a GPU, transformers would download kernels from the Hub. No contender uses them here.
os.environ["USE_HUB_KERNELS"] = "NO"
os.environ["HF_HUB_OFFLINE"] = "1"

import tokenizers
import torch
import transformers
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

TEMPLATE = Path(__file__).parents[1] / "scripts/templates/finetune_lm.py"
spec = importlib.util.spec_from_file_location("finetune_lm", TEMPLATE)
template = importlib.util.module_from_spec(spec)
spec.loader.exec_module(template)

IS_SIMULATED = "STAND_IN_GPUS" in os.environ
ON_GPU = torch.cuda.is_available()
PRECISION = "bf16" if ON_GPU else "fp32"
BATCH_SIZE = 8
# With fewer than 200 steps, the Trainer sorts smaller groups than the template, and so pads more.
STEPS = 3 if IS_SIMULATED else 200
LR = 0.0003
WARMUP = STEPS // 20


class Shape(NamedTuple):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int


SMALL = Shape(1024, 128, 384, 2, 4, 2)
SMOLLM2_135M = Shape(49152, 576, 1536, 30, 9, 3)
SHAPE = SMOLLM2_135M if ON_GPU and not IS_SIMULATED else SMALL


# ----- The model and the chats --------------------------------------------------------------------


SPECIAL_WORDS = ["<pad>", "<end>", "User:", "Assistant:"]
WORDS = [f"w{number}" for number in range(SHAPE.vocab_size - len(SPECIAL_WORDS))]


def save_model(folder: Path) -> Any:
    """Save a Llama and a tokenizer with one token for each word. Return the tokenizer."""
    vocabulary = {word: index for index, word in enumerate(SPECIAL_WORDS + WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="<end>",
        chat_template=template.PLAIN_CHAT_TEMPLATE,
    )
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(**SHAPE._asdict(), tie_word_embeddings=True)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return tokenizer


def make_chats() -> list[dict[str, Any]]:
    """The lengths are log-normal, so most chats are short and a few are many times as long."""
    rng = random.Random(0)
    zipf_weights = list(itertools.accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))

    def message(role: str, median_words: int) -> dict[str, str]:
        length = min(1 + int(median_words * rng.lognormvariate(0, 0.8)), 400)
        words = rng.choices(WORDS, cum_weights=zipf_weights, k=length)
        return {"role": role, "content": " ".join(words)}

    chats = []
    for _ in range(STEPS * BATCH_SIZE):
        messages = []
        for _ in range(rng.choice([1, 1, 1, 2])):
            messages += [message("user", 20), message("assistant", 50)]
        chats.append({"messages": messages})
    return chats


# ----- The contenders, which each return the mean of their steps' losses --------------------------


def with_template(model_folder: Path, data: Path, out: Path) -> float:
    flags = [f"--model={model_folder}", f"--data={data}", f"--out={out}", "--epochs=1"]
    flags += [f"--batch-size={BATCH_SIZE}", f"--lr={LR}", f"--warmup={WARMUP}"]
    template.main([*flags, f"--precision={PRECISION}"])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The template has taken over Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    records = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    intervals = itertools.pairwise([{"step": 0}, *records])
    return sum(last["loss"] * (last["step"] - first["step"]) for first, last in intervals) / STEPS


def with_trainer(
    model_folder: Path, samples: list[dict[str, list[int]]], out: Path, sampling: str
) -> float:
    """Only the optimizer's settings and the precision are changed, to match the template's."""
    arguments = transformers.TrainingArguments(
        output_dir=str(out),
        num_train_epochs=1,
        per_device_train_batch_size=BATCH_SIZE,
        train_sampling_strategy=sampling,
        bf16=PRECISION == "bf16",
        optim="adamw_torch_fused",
        learning_rate=LR,
        adam_beta2=0.95,
        weight_decay=0.1,
        warmup_steps=WARMUP,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 0.1},
        use_cpu=not ON_GPU,
        disable_tqdm=True,
        report_to="none",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    trainer = transformers.Trainer(model, arguments, data_collator=collator, train_dataset=samples)
    return trainer.train().training_loss


# ----- Timing and reporting -----------------------------------------------------------------------


def time_epoch(train: Callable[[Path], float]) -> tuple[float, float]:
    """Return the epoch's seconds and its loss."""
    times = []

    def record_start(*_: object) -> None:
        start_hook.remove()
        times.append(time.perf_counter())

    def record_step(*_: object) -> None:
        if ON_GPU and len(times) == STEPS:
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    start_hook = register_module_forward_pre_hook(record_start)
    step_hook = register_optimizer_step_post_hook(record_step)
    with tempfile.TemporaryDirectory() as out, redirect_stdout(None):
        loss = train(Path(out))
    step_hook.remove()
    assert len(times) == 1 + STEPS, f"It took {len(times) - 1} steps, and not {STEPS}."
    return times[-1] - times[0], loss


def summary(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


OURS = "`finetune_lm.py`"


def main(rounds: int) -> None:
    transformers.logging.disable_progress_bar()
    chats = make_chats()
    with tempfile.TemporaryDirectory() as folder:
        model_folder = Path(folder, "model")
        tokenizer = save_model(model_folder)
        data = Path(folder, "chats.jsonl")
        data.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
        samples = [
            {"input_ids": sample.input_ids.tolist(), "labels": sample.labels.tolist()}
            for chat in chats
            for sample in template.encode_chat(tokenizer, chat)
        ]
        lengths = [len(sample["input_ids"]) for sample in samples]
        trainer = partial(with_trainer, model_folder, samples)
        contenders = {
            "Trainer, by default": partial(trainer, sampling="random"),
            "Trainer, grouped by length": partial(trainer, sampling="group_by_length"),
            OURS: partial(with_template, model_folder, data),
        }
        speeds: dict[str, list[float]] = {name: [] for name in contenders}
        losses = {}
        for _ in range(rounds):
            for name, train in contenders.items():
                seconds, losses[name] = time_epoch(train)
                speeds[name].append(sum(lengths) / seconds)

    if IS_SIMULATED:
        print("CUDA is simulated, so these figures say nothing about a GPU.\n")
    print(f"{SHAPE}, in {PRECISION} on the {'GPU' if ON_GPU else 'CPU'}.")
    print(f"{len(chats):,} chats of {summary(lengths, ',.0f')} tokens, at batch {BATCH_SIZE}.\n")
    print(f"| Contender | Real tokens per second | {OURS} is | Loss |\n|---|---|---|---|")
    for name in contenders:
        ratios = [ours / theirs for ours, theirs in zip(speeds[OURS], speeds[name])]
        ratio = "" if name == OURS else summary(ratios, ".2f")
        print(f"| {name} | {summary(speeds[name], ',.0f')} | {ratio} | {losses[name]:.3f} |")
    assert max(losses.values()) < 1.03 * min(losses.values()), "They have not learned alike."


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
