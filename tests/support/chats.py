"""A tiny Hugging Face model, its tokenizer and some chats for finetune_lm.py, all made offline.

transformers takes seconds to import, so only the functions that need it import it.
"""

import json
import random
from pathlib import Path

import torch

START = "<|start|>"
END = "<|end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|start|>{{ message.role }}\n{{ message.content }}<|end|>"
    "{% endfor %}"
    "{{ '<|start|>assistant\\n' if add_generation_prompt }}"
)
WORDS = ("red", "green", "blue", "cat", "dog", "owl", "runs", "sleeps", "été", "夏")


def tiny_tokenizer(chat_template=CHAT_TEMPLATE, **options):
    """A fast tokenizer with a token for each byte, START and END. It has no padding token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([START, END])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, chat_template=chat_template, **options
    )


def save_tiny_model(folder="tiny", tokenizer=None, **config):
    """Save a Llama with random weights, and its tokenizer. `config` overrides LlamaConfig's."""
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = tokenizer or tiny_tokenizer()
    defaults = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 512,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**defaults | config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def chat(*contents):
    """A chat in which the user and the assistant take turns."""
    roles = ("user", "assistant")
    messages = [{"role": roles[turn % 2], "content": text} for turn, text in enumerate(contents)]
    return {"messages": messages}


def random_chats(count, max_words=8, seed=0):
    """Chats with one to three answers, in which each message has 1 to `max_words` words."""
    rng = random.Random(seed)

    def sentence():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, max_words)))

    return [chat(*(sentence() for _ in range(2 * rng.randint(1, 3)))) for _ in range(count)]


def write_chats(chats, path="chats.jsonl"):
    lines = [json.dumps(chat, ensure_ascii=False) + "\n" for chat in chats]
    Path(path).write_text("".join(lines), encoding="utf-8")
    return str(path)
