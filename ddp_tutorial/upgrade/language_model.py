"""Converting train_lm.py's snapshot and weights.

Formats 1 and 2 have the same GPT under different names. Its parameters are in the same order, so
the optimizer's state, which is stored by position, carries over.
"""

import math
import time
from typing import Any

from torch import Tensor

Snapshot = dict[str, Any]
Weights = dict[str, Tensor]

SIZES = ("context", "width", "layers", "heads")
GPT_NAMES = {
    "tokens": "tok_emb.weight",
    "places": "pos_emb.weight",
    "score.0.weight": "ln_f.weight",
    "score.0.bias": "ln_f.bias",
    "score.1.weight": "lm_head.weight",
    "score.1.bias": "lm_head.bias",
}
BLOCK_NAMES = {
    "ask.0.weight": "ln_1.weight",
    "ask.0.bias": "ln_1.bias",
    "ask.1.weight": "qkv.weight",
    "merge.weight": "proj.weight",
    "merge.bias": "proj.bias",
    "mlp.0.weight": "ln_2.weight",
    "mlp.0.bias": "ln_2.bias",
    "mlp.1.weight": "mlp.0.weight",
    "mlp.1.bias": "mlp.0.bias",
    "mlp.3.weight": "mlp.2.weight",
    "mlp.3.bias": "mlp.2.bias",
}


def from_format_1(snapshot: Snapshot) -> Snapshot:
    """The text's checksum is left out, because format 1's hash of the text cannot be converted."""
    old = snapshot["settings"]
    settings = {"script": "train_lm.py", "global batch size": old["global batch"]}
    for flag in (*SIZES, "steps", "lr", "warmup", "seed", "precision"):
        settings[f"--{flag}"] = old[flag]
    weights = snapshot["model"]
    # Whatever else the user's copy saved is carried over.
    return snapshot | {
        "format": 2,
        "saved_at": time.time(),
        "settings": settings,
        "model": rename_weights(weights) if is_format_1_gpt(weights) else weights,
        "optimizer": with_fused_groups(snapshot["optimizer"]),
        "scaler": snapshot["scaler"],
        "step": snapshot["step"],
        "best_loss": math.inf,
    }


def with_fused_groups(optimizer: dict[str, Any]) -> dict[str, Any]:
    """Loading an optimizer's state replaces its options, which would turn the fused kernel off."""
    groups = []
    for group in optimizer["param_groups"]:
        is_adam = "amsgrad" in group and "fused" in group
        groups.append(group | {"fused": True, "foreach": None} if is_adam else group)
    return optimizer | {"param_groups": groups}


def count_layers(weights: Weights) -> int:
    return (len(weights) - len(GPT_NAMES)) // len(BLOCK_NAMES)


def new_names(layers: int) -> dict[str, str]:
    names = dict(GPT_NAMES)
    for layer in range(layers):
        for old_name, new_name in BLOCK_NAMES.items():
            names[f"blocks.{layer}.{old_name}"] = f"blocks.{layer}.{new_name}"
    return names


def is_format_1_gpt(weights: Any) -> bool:
    """All names must match. A user's own model may share some, and still needs them as they are."""
    return isinstance(weights, dict) and set(weights) == set(new_names(count_layers(weights)))


def is_current_gpt(weights: Any) -> bool:
    if not isinstance(weights, dict):
        return False
    return set(weights) == set(new_names(count_layers(weights)).values())


def rename_weights(weights: Weights) -> Weights:
    names = new_names(count_layers(weights))
    return {names[name]: tensor for name, tensor in weights.items()}


def sizes_from_settings(settings: dict[str, Any]) -> dict[str, int]:
    return {name: settings[f"--{name}"] for name in SIZES}


def config_without_heads(weights: Weights) -> str:
    context, width = weights["pos_emb.weight"].shape
    layers = count_layers(weights)
    return f'{{"context": {context}, "width": {width}, "layers": {layers}, "heads": HEADS}}'


def advice(snapshot: Snapshot) -> list[str]:
    """Return what the user must know before resuming an upgraded snapshot."""
    lines = [
        "Give it the same --text, because the first resume cannot check that.",
        "The batches will differ: a batch counts full windows of packed text, not documents.",
        "The test loss will be optimistic, because the test set is the end of the text, and the "
        "run has already trained on part of that.",
    ]
    if is_current_gpt(snapshot["model"]):
        return lines + vocabulary_advice(snapshot["model"])
    return lines + [
        "The model is not the template's GPT, so its weights keep their names. "
        "Copy your model and tokenizer into build_model() and build_tokenizer()."
    ]


def vocabulary_advice(weights: Weights) -> list[str]:
    vocab_size = len(weights["tok_emb.weight"])
    if vocab_size == 256:
        return []
    return [
        f"The model has {vocab_size} tokens. Copy your tokenizer into build_tokenizer(), set "
        f"VOCAB_SIZE to {vocab_size}, and do not round it up in build_model()."
    ]
