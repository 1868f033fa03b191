"""finetune_lm.py, on a tiny model with random weights.

Each process that imports transformers pays seconds for it. So runs on one rank are made in this
process, and runs on several ranks share one `launch`.
"""

import itertools
import json
import runpy
import shutil
import signal
from datetime import datetime
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from ddp_tutorial import launch
from support import ROOT, load, torchrun
from support.chats import (
    CHAT_TEMPLATE,
    END,
    START,
    chat,
    random_chats,
    save_tiny_model,
    tiny_tokenizer,
    write_chats,
)
from support.templates import TEMPLATES, edited, files_in, slow

NAME = "finetune_lm.py"
SCRIPT = TEMPLATES / NAME
FLAGS = ("--model", "tiny", "--data", "chats.jsonl", "--epochs", 2, "--batch-size", 4)
FLAGS += ("--lr", 0.001, "--warmup", 2, "--log-every", 1, "--out", "out")
STOP_AFTER_STEP_3 = """
plain_optimizer_step = optimizer_step


def optimizer_step(state, lr):
    plain_optimizer_step(state, lr)
    if state.step == 2 and dist.get_rank() == dist.get_world_size() - 1:
        signal.raise_signal(signal.SIGTERM)
"""


@pytest.fixture(scope="module")
def template():
    return runpy.run_path(str(SCRIPT))


@pytest.fixture(autouse=True)
def model_and_chats(own_folder, monkeypatch):
    """In batches of 4 or 6, these 13 chats leave a last batch of one."""
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # Later tests fork this process.
    # With large weights, the loss depends strongly on which tokens are seen and labelled.
    save_tiny_model(initializer_range=0.3, attention_dropout=0.5)
    write_chats(random_chats(13, max_words=4))


def finetune(*flags, script=SCRIPT):
    """Run the script in this process, as a job of one rank. `flags` override FLAGS."""
    names = runpy.run_path(str(script))
    args = names["parse_args"]([str(flag) for flag in (*FLAGS, *flags)])
    stop_signals = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    handlers = {signum: signal.getsignal(signum) for signum in stop_signals}
    try:
        names["run_training"](args, torch.device("cpu"))
    finally:
        for signum, handler in handlers.items():
            signal.signal(signum, handler)
        if dist.is_initialized():
            dist.destroy_process_group()


def refusal(*flags, script=SCRIPT):
    with pytest.raises(SystemExit) as caught:
        finetune(*flags, script=script)
    return str(caught.value)


def finetune_on_ranks(ranks, *commands):
    """Run each (script, *flags) in turn. Return each one's exit message, or None if it finished."""

    def run_all():
        messages = []
        for script, *flags in commands:
            try:
                runpy.run_path(str(script))["main"]([str(flag) for flag in (*FLAGS, *flags)])
                messages.append(None)
            except SystemExit as stop:
                messages.append(str(stop))
        return messages

    first, *others = launch(run_all, nprocs=ranks)
    assert all(messages == first for messages in others)
    return first


def records(out="out"):
    return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def losses(out="out"):
    return [record["loss"] for record in records(out)]


def weights(folder="out/model"):
    from safetensors.torch import load_file

    return load_file(f"{folder}/model.safetensors")


def momentum_norm(out):
    states = load(f"{out}/snapshot.pt")["optimizer"]["state"].values()
    return torch.cat([state["exp_avg"].flatten() for state in states]).norm()


def assert_same_run(out, reference, exactly=False):
    assert losses(out) == pytest.approx(losses(reference), rel=0, abs=0 if exactly else 1e-4)
    actual = weights(f"{out}/model")
    expected = weights(f"{reference}/model")
    # A step moves a weight by up to 1e-3.
    torch.testing.assert_close(actual, expected, rtol=0, atol=0 if exactly else 2e-4)


# ----- Labels -------------------------------------------------------------------------------------


def marked(template, tokenizer, chat):
    """Return each of the chat's samples as text, with brackets around its labelled tokens."""
    texts = []
    for input_ids, labels in template["encode_chat"](tokenizer, chat):
        is_labelled = labels != -100
        assert labels[is_labelled].equal(input_ids[is_labelled])
        text = ""
        pairs = zip(is_labelled.tolist(), input_ids.tolist())
        for in_loss, group in itertools.groupby(pairs, key=lambda pair: pair[0]):
            part = tokenizer.decode([token for _, token in group])
            text += f"[{part}]" if in_loss else part
        texts.append(text.replace(START, "<").replace(END, ">"))
    return texts


def test_each_answer_and_its_end_token_are_labelled_and_nothing_else(template):
    example = chat("夏", "夏 été", "été", "été", "Unanswered")
    example["messages"].insert(0, {"role": "system", "content": "assistant\nété"})
    assert marked(template, tiny_tokenizer(), example) == [
        "<system\nassistant\nété><user\n夏><assistant\n[夏 été>]<user\nété><assistant\n[été>]"
    ]


def test_a_greeting_an_empty_answer_and_an_answer_of_weight_0_are_not_labelled(template):
    example = chat("", "Hello", "A", "Wrong", "B", " ", "C", "Right")
    del example["messages"][0]
    example["messages"][2]["weight"] = 0
    assert marked(template, tiny_tokenizer(), example) == [
        "<assistant\nHello><user\nA><assistant\nWrong><user\nB><assistant\n >"
        "<user\nC><assistant\n[Right>]"
    ]


def test_a_tool_call_is_labelled_and_its_result_is_not(template):
    calls = "{% for call in message.tool_calls %}{{ call.function.name }}(){% endfor %}"
    with_calls = CHAT_TEMPLATE.replace("content }}", "content }}" + calls)
    messages = [
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "clock"}}]},
        {"role": "tool", "content": "12"},
        {"role": "assistant", "content": "Noon"},
    ]
    line = json.dumps({"messages": messages, "tools": [{"name": "clock"}]})
    tokenizer = tiny_tokenizer("{{ tools[0].name }}" + with_calls)
    assert marked(template, tokenizer, template["parse_chat"](line)) == [
        "clock<user\nTime?><assistant\n[clock()>]<tool\n12><assistant\n[Noon>]"
    ]
    with pytest.raises(ValueError, match="drops 'clock' from the answer"):
        marked(template, tiny_tokenizer(), template["parse_chat"](line))


def test_a_reasoning_models_template_takes_answers_with_and_without_reasoning(template):
    tokenizer = tiny_tokenizer(CHAT_TEMPLATE.replace("assistant\\n'", "assistant\\n(think)'"))
    assert marked(template, tokenizer, chat("A", "B", "C", "(think)hmm(/think)D")) == [
        "<user\nA><assistant\n[B>]<user\nC><assistant\n(think)[hmm(/think)D>]"
    ]


def test_if_the_template_rewrites_earlier_turns_each_answer_follows_its_real_prompt(template):
    """Like Qwen 3's, this template keeps only the last answer's reasoning."""
    content = "message.content if loop.last else message.content.split('|')[-1]"
    tokenizer = tiny_tokenizer(CHAT_TEMPLATE.replace("message.content", content))
    assert marked(template, tokenizer, chat("A", "hmm|B", "C", "well|D")) == [
        "<user\nA><assistant\n[hmm|B>]",
        "<user\nA><assistant\nB><user\nC><assistant\n[well|D>]",
    ]


def test_a_tokenizer_that_adds_a_first_token_does_not_add_it_twice(template):
    from tokenizers.processors import TemplateProcessing

    tokenizer = tiny_tokenizer()
    start = (START, tokenizer.convert_tokens_to_ids(START))
    processor = TemplateProcessing(single=f"{START} $A", special_tokens=[start])
    tokenizer.backend_tokenizer.post_processor = processor
    assert tokenizer.decode(tokenizer.encode("A")) == f"{START}A"
    assert marked(template, tokenizer, chat("A", "B")) == ["<user\nA><assistant\n[B>]"]


def test_a_token_that_spans_the_start_of_an_answer_is_labelled(template):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["\nYes"])
    assert marked(template, tokenizer, chat("A", "Yes!")) == ["<user\nA><assistant[\nYes!>]"]


def test_a_prompt_and_completion_are_a_chat_of_one_turn(template):
    line = '{"system": "S", "prompt": "A", "completion": "B"}'
    assert marked(template, tiny_tokenizer(), template["parse_chat"](line)) == [
        "<system\nS><user\nA><assistant\n[B>]"
    ]


def test_a_model_with_no_chat_template_is_given_one_and_saved_with_it(template, capsys):
    from transformers import AutoTokenizer

    save_tiny_model("base", tiny_tokenizer(chat_template=None))
    finetune("--model", "base")
    assert "base has no chat template" in capsys.readouterr().out
    saved = AutoTokenizer.from_pretrained("out/model")
    assert marked(template, saved, chat("A", "B", "C", "D")) == [
        "User: A\nAssistant:[ B>]User: C\nAssistant:[ D>]"
    ]


@pytest.mark.parametrize(
    "chat_template, reason",
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages | length }}" + CHAT_TEMPLATE, "changes the prompt"),
        (CHAT_TEMPLATE.replace("message.content", "message.content[:1]"), "from the answer"),
    ],
    ids=["raises", "changes the prompt", "drops words"],
)
def test_a_chat_template_that_cannot_be_used_is_refused(chat_template, reason):
    tiny_tokenizer(chat_template).save_pretrained("tiny")
    message = refusal()
    assert "line 1 of chats.jsonl" in message and reason in message


# ----- Reading --data -----------------------------------------------------------------------------


def test_a_file_saved_on_windows_gives_the_same_run(capsys):
    # str.splitlines() would break a line at U+2028 and U+0085.
    write_chats([chat("A\r\nB", "C\u2028D\x85E"), chat("été", "夏")])
    finetune()
    first, second, _ = Path("chats.jsonl").read_bytes().split(b"\n")
    Path("windows.jsonl").write_bytes(b"\xef\xbb\xbf" + first + b"\r\n\r\n \t\r\n" + second)
    finetune("--data", "windows.jsonl", "--out", "windows")
    assert "Found 2 chats in windows.jsonl" in capsys.readouterr().out
    assert_same_run("windows", "out", exactly=True)


@pytest.mark.parametrize(
    "context, max_length, limit", [(512, 30, "--max-length"), (30, 2048, "the model's context")]
)
def test_long_and_unanswered_chats_are_reported_and_left_out(context, max_length, limit, capsys):
    save_tiny_model(max_position_embeddings=context)
    longest = chat("A", "B" * 10)
    unanswered = [chat("A"), chat(), {"prompt": "A", "completion": ""}]
    write_chats([longest, *unanswered, *[chat("A", "B" * 11)] * 6])
    finetune("--max-length", max_length)
    output = capsys.readouterr().out
    assert "Found 10 chats" in output
    assert "Skipped 3 with no answer from the assistant (line 2, line 3, line 4)." in output
    lines = "line 5, line 6, line 7, line 8, line 9, ..."
    assert f"Skipped 6 too long for {limit}, which is 30 tokens ({lines})." in output
    assert "of 30 tokens, with 11 labelled" in output


@pytest.mark.parametrize(
    "line, reason",
    [
        ('{"messages": [', "one whole JSON object"),
        ('[{"prompt": "A", "completion": "B"}]', "each chat on its own line"),
        ('{"text": "A"}', 'needs "messages"'),
        ('{"prompt": "A", "completion": 4}', 'the strings "prompt" and "completion"'),
        ('{"messages": "A"}', "must be a list"),
        ('{"messages": [{"role": "Assistant", "content": "A"}]}', "one has 'Assistant'"),
        ('{"messages": [{"role": "user", "content": [{"text": "A"}]}]}', '"content"'),
    ],
)
def test_a_bad_line_is_named_by_its_number(line, reason):
    Path("chats.jsonl").write_text(f"{json.dumps(chat('A', 'B'))}\n\n{line}\n")
    message = refusal()
    assert "line 3 of chats.jsonl" in message and reason in message
    assert not files_in("out")


def test_an_unusable_file_is_refused():
    Path("empty.jsonl").touch()
    assert "empty.jsonl has no chat" in refusal("--data", "empty.jsonl")
    assert "Cannot read missing.jsonl" in refusal("--data", "missing.jsonl")
    Path("utf16.jsonl").write_text(json.dumps(chat("A", "B")), encoding="utf-16")
    assert "not UTF-8" in refusal("--data", "utf16.jsonl")


def test_an_unusable_model_is_refused(capsys):
    from transformers import BertConfig, GPT2Config

    Path("empty").mkdir()
    assert "Cannot load --model empty" in refusal("--model", "empty")
    GPT2Config().save_pretrained("no_tokenizer")
    assert "no_tokenizer has no fast tokenizer" in refusal("--model", "no_tokenizer")
    shutil.copytree("tiny", "out/model")
    refusal("--model", "./out/model/")
    assert "the folder that this run would write" in capsys.readouterr().err
    Path("tiny/model.safetensors").write_bytes(b"truncated")
    assert "Cannot load --model tiny" in refusal()
    BertConfig().save_pretrained("tiny")
    assert "tiny is not a causal language model" in refusal()


# ----- Batching and the loss ----------------------------------------------------------------------


def test_batches_have_similar_lengths_and_each_sample_once_an_epoch(template):
    lengths = list(range(1, 1002))
    samples = [template["Sample"](torch.zeros(length), None) for length in lengths]

    def plan(seed):
        batches = template["plan_batches"](samples, 8, epochs=2, seed=seed)
        return [[len(sample.input_ids) for sample in batch] for batch in batches]

    batches = plan(seed=0)
    assert batches == plan(seed=0) != plan(seed=1)
    assert max(batches[0]) == max(lengths), "running out of memory should happen at once"
    epochs = batches[:126], batches[126:]
    for epoch in epochs:
        assert sorted(itertools.chain(*epoch)) == lengths
        assert sorted(map(len, epoch)) == [1] + [8] * 125
        # With random batches, the padding would add 78%.
        assert sum(max(batch) * len(batch) for batch in epoch) < 1.1 * sum(lengths)
        rises = sum(max(before) < max(after) for before, after in itertools.pairwise(epoch))
        assert 30 < rises < 95, "the batches are not shuffled"
    assert sorted(epochs[0]) != sorted(epochs[1])


@pytest.mark.parametrize("padding", [{}, {"pad_token": END, "padding_side": "left"}], ids=str)
def test_the_first_loss_is_the_models_own_on_the_answers(padding):
    from transformers import AutoModelForCausalLM

    tokenizer = tiny_tokenizer(**padding)
    tokenizer.save_pretrained("tiny")
    chats = random_chats(5)
    write_chats(chats)
    finetune("--batch-size", 3, "--accumulate", 2, "--epochs", 1)

    rows = []
    for example in chats:
        input_ids = []
        labels = []
        for message in example["messages"]:
            header = tokenizer.encode(f"{START}{message['role']}\n")
            body = tokenizer.encode(message["content"] + END)
            input_ids += header + body
            labels += [-100] * len(header)
            labels += body if message["role"] == "assistant" else [-100] * len(body)
        rows.append({"input_ids": input_ids, "labels": labels, "attention_mask": [1] * len(labels)})
    longest = max(len(row["labels"]) for row in rows)
    batch = {
        name: torch.tensor([row[name] + [pad] * (longest - len(row[name])) for row in rows])
        for name, pad in (("input_ids", 7), ("labels", -100), ("attention_mask", 0))
    }
    expected = AutoModelForCausalLM.from_pretrained("tiny")(**batch).loss.item()
    assert losses() == [pytest.approx(expected, abs=1e-4)]


# ----- Training -----------------------------------------------------------------------------------


@pytest.mark.parametrize("ranks", [2, slow(3)])
def test_any_split_gives_the_same_run_and_resumes_exactly(ranks, capsys):
    """The model has dropout, and each epoch has a batch that leaves only rank 0 a sample."""
    finetune("--batch-size", 2 * ranks, "--out", "one rank")
    stopping = edited(NAME, STOP_AFTER_STEP_3)
    accumulating = ("--batch-size", 1, "--accumulate", 2, "--activation-checkpointing")
    messages = finetune_on_ranks(
        ranks,
        (SCRIPT, "--batch-size", 2, "--out", "ranks"),
        (SCRIPT, *accumulating, "--out", "accumulated"),
        (stopping, "--batch-size", 2, "--out", "resumed"),
        (SCRIPT, "--batch-size", 2, "--out", "resumed"),
        (stopping, "--batch-size", 2, "--out", "moved"),
    )
    stopped = "Stopped by a signal, and saved. Run the same command to resume."
    assert messages == [None, None, stopped, None, stopped]
    assert "Resuming from resumed/snapshot.pt at step 3" in capsys.readouterr().out
    assert_same_run("resumed", "ranks", exactly=True)
    assert not Path("moved/model").exists()
    finetune("--batch-size", ranks, "--accumulate", 2, "--out", "moved")
    for out in ("ranks", "accumulated", "moved"):
        assert_same_run(out, "one rank")


def test_gpt_2s_dropout_is_turned_off_too():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=258, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3)
    GPT2LMHeadModel(config).save_pretrained("tiny")
    finetune()
    finetune("--batch-size", 1, "--accumulate", 4, "--out", "accumulated")
    assert losses("accumulated") == pytest.approx(losses(), abs=1e-4)


def spy_on_mlp(monkeypatch):
    """Return a list that receives the output's dtype each time that a layer's MLP is computed."""
    from transformers.models.llama.modeling_llama import LlamaMLP

    forward = LlamaMLP.forward
    dtypes = []

    def spy(self, hidden):
        dtypes.append(self.up_proj(hidden.detach()).dtype)
        return forward(self, hidden)

    monkeypatch.setattr(LlamaMLP, "forward", spy)
    return dtypes


def test_activation_checkpointing_computes_each_layer_twice_for_the_same_run(monkeypatch):
    calls = spy_on_mlp(monkeypatch)
    finetune()
    assert len(calls) == 2 * 8  # Two layers and eight steps.
    calls.clear()
    finetune("--activation-checkpointing", "--out", "recomputed")
    assert len(calls) == 2 * 2 * 8
    assert_same_run("recomputed", "out")


@pytest.mark.parametrize("precision, dtype", [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_keeps_float32_weights_and_resumes(precision, dtype, monkeypatch):
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained("tiny", dtype=torch.bfloat16).save_pretrained("tiny")
    finetune("--out", "fp32")
    dtypes = spy_on_mlp(monkeypatch)
    finetune("--precision", precision)
    assert set(dtypes) == {dtype}
    assert {tensor.dtype for tensor in weights().values()} == {torch.float32}
    assert losses()[0] == pytest.approx(losses("fp32")[0], rel=0.02)
    assert sum(losses()[4:]) < sum(losses()[:4])
    scaler = load("out/snapshot.pt")["scaler"]
    assert bool(scaler) == (precision == "fp16")
    # Adam would hide gradients that were clipped while they were still scaled up 65,536 times.
    assert 0.3 < momentum_norm("out") / momentum_norm("fp32") < 3

    flags = ("--precision", precision, "--out", "resumed")
    assert "Stopped" in refusal(*flags, script=edited(NAME, STOP_AFTER_STEP_3))
    finetune(*flags)
    assert_same_run("resumed", "out", exactly=True)
    assert load("resumed/snapshot.pt")["scaler"] == scaler


def test_frozen_weights_stay_out_of_the_snapshot_and_the_run_resumes_exactly():
    frozen = """
plain_build_model = build_model


def build_model(args):
    model = plain_build_model(args)
    model.model.layers[0].requires_grad_(False)
    return model
"""
    finetune("--out", "uninterrupted", script=edited(NAME, frozen))
    refusal(script=edited(NAME, frozen + STOP_AFTER_STEP_3))
    assert not any("layers.0" in name for name in load("out/snapshot.pt")["model"])
    assert "number of trained weights" in refusal()
    finetune(script=edited(NAME, frozen))
    assert_same_run("out", "uninterrupted", exactly=True)


@pytest.mark.slow
def test_a_multimodal_model_trains_on_text_although_its_vision_encoder_is_unused():
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    text = sizes | {"vocab_size": 258, "num_key_value_heads": 1, "attention_dropout": 0.5}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    Gemma3ForConditionalGeneration(config).save_pretrained("tiny")
    finetune()
    flags = ("--batch-size", 1, "--accumulate", 2, "--activation-checkpointing", "--out", "ranks")
    assert finetune_on_ranks(2, (SCRIPT, *flags)) == [None]
    assert losses("ranks") == pytest.approx(losses(), abs=1e-4)


def test_the_saved_model_opens_and_gives_the_trained_answers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    answers = {"cat?": "miaow", "dog?": "woof"}
    write_chats([{"prompt": prompt, "completion": answer} for prompt, answer in answers.items()])
    finetune("--epochs", 80, "--lr", 0.01)
    assert losses()[-1] < 0.1
    assert {"step", "lr", "tokens_per_second", "peak_memory_bytes"} <= records()[0].keys()
    assert {path.name for path in Path("out").glob("[!.]*")} == {
        "metrics.jsonl",
        "model",
        "snapshot.pt",
    }

    shutil.rmtree("tiny")
    model = AutoModelForCausalLM.from_pretrained("out/model")
    tokenizer = AutoTokenizer.from_pretrained("out/model")
    for prompt, answer in answers.items():
        messages = chat(prompt)["messages"]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=20)
        assert tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]) == answer + END


@pytest.mark.slow
def test_it_runs_under_torchrun():
    output = torchrun(2, SCRIPT, *FLAGS, "--batch-size", 2, "--out", "torchrun")
    assert output.count("Found 13 chats") == 1
    finetune()
    assert_same_run("torchrun", "out")


# ----- The output folder --------------------------------------------------------------------------


def test_another_runs_snapshot_is_refused_and_left_alone():
    refusal(script=edited(NAME, STOP_AFTER_STEP_3))
    before = files_in("out")
    shutil.copytree("tiny", "other")
    chats = random_chats(13, max_words=4)
    chats[-1]["messages"][0]["content"] += "!"
    for flag, value, setting in [
        ("--model", "other", "--model"),
        ("--data", write_chats(chats, "edited.jsonl"), "samples' checksum"),
        ("--max-length", 80, "samples' checksum"),
        ("--accumulate", 2, "global batch size"),
        ("--epochs", 3, "--epochs"),
        ("--lr", 0.002, "--lr"),
        ("--warmup", 1, "--warmup"),
        ("--seed", 1, "--seed"),
        ("--precision", "bf16", "--precision"),
    ]:
        assert f"is for a run whose {setting} is" in refusal(flag, value)
    tiny_tokenizer(" " + CHAT_TEMPLATE).save_pretrained("tiny")
    assert "whose chat template's checksum is" in refusal()
    assert files_in("out") == before
    Path("out/snapshot.pt").write_bytes(before["snapshot.pt"][:-100])
    assert "out/snapshot.pt is damaged" in refusal()


def test_a_run_resumes_on_another_day_although_its_chat_template_gives_the_date(monkeypatch):
    tiny_tokenizer("{{ strftime_now('%d') }}" + CHAT_TEMPLATE).save_pretrained("tiny")
    clock = Mock()
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    clock.now.return_value = datetime(2025, 1, 1)
    refusal(script=edited(NAME, STOP_AFTER_STEP_3))
    clock.now.assert_called()
    clock.now.return_value = datetime(2025, 1, 2)
    finetune()
    assert len(losses()) == 8


def test_a_finished_model_is_never_lost(capsys):
    finetune()
    trained = files_in("out/model")
    finetune()
    assert "already finished" in capsys.readouterr().out

    Path("out/model").rename("out/model.partial")  # The job was killed as it saved the model.
    finetune()
    assert files_in("out/model") == trained and len(losses()) == 8

    Path("out/snapshot.pt").unlink()
    finetune("--seed", 1)
    assert files_in("out/model.1") == trained != files_in("out/model")


def test_a_diverged_model_is_not_saved():
    diverging = STOP_AFTER_STEP_3.replace(
        "signal.raise_signal(signal.SIGTERM)", "state.model.lm_head.weight.data.fill_(math.nan)"
    )
    assert "The loss is nan" in refusal("--save-every", 2, script=edited(NAME, diverging))
    assert load("out/snapshot.pt")["step"] == 2 and not Path("out/model").exists()


def test_an_fp16_run_that_skips_every_step_is_stopped():
    nan_gradients = """
plain_compute_loss = compute_loss


def compute_loss(*args):
    loss = plain_compute_loss(*args)
    loss.register_hook(lambda gradient: gradient * math.nan)
    return loss
"""
    write_chats([chat("A", "B")])
    message = refusal("--precision", "fp16", "--epochs", 40, script=edited(NAME, nan_gradients))
    assert "gradients are always NaN" in message and not Path("out/model").exists()


def test_a_stored_run_of_format_2_resumes():
    """It was stopped after step 3 of 8. template-weights has the uninterrupted run's weights."""
    formats = ROOT / "tests/formats"
    shutil.copytree(formats / "template-v2-finetune", "out")
    stored_settings = load("out/snapshot.pt")["settings"]
    stored_losses = losses()
    save_tiny_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    finetune("--data", "out/chats.jsonl")
    assert losses()[:3] == stored_losses and len(losses()) == 8
    expected = load(formats / "template-weights/template-v2-finetune.pt")
    torch.testing.assert_close(weights(), expected, rtol=0, atol=1e-4)
    # A setting that was renamed would silently go unchecked. The optimizer's depend on torch.
    own_names = itertools.takewhile(lambda name: name != "optimizer", stored_settings)
    assert set(own_names) <= load("out/snapshot.pt")["settings"].keys()
