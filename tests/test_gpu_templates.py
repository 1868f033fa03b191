"""The templates on a GPU, alone and as two NCCL ranks that share it."""

import json
import os
import re
import runpy
import signal
import warnings
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from ddp_tutorial import RankError, launch
from ddp_tutorial.launching.shell import Job, run
from support import ROOT, accuracy, load, torchrun, words
from support.chats import chat, random_chats, save_tiny_model, write_chats
from support.templates import (
    AWKWARD_DATA,
    AWKWARD_MODEL,
    GPT_WITH_DROPOUT,
    TEMPLATES,
    TINY_GPT,
    assert_same_model,
    edited,
    kill_rank_1_once,
    on_warm_ranks,
    sharing_the_gpu,
    two_nodes,
    two_restarting_nodes,
)

needs_webdataset = pytest.mark.skipif(not find_spec("webdataset"), reason="needs webdataset")
needs_transformers = pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
RESUMABLE = ["train_resumable.py", pytest.param("train_streaming.py", marks=needs_webdataset)]
DISTRIBUTED = ["train_ddp.py", *RESUMABLE]
DETERMINISTIC = """
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
"""
SHORT = ("--epochs", 3, "--workers", 1)


def deterministic_variant(name, after_step=""):
    path = "interrupted.py" if after_step else None
    return edited(name, AWKWARD_MODEL, AWKWARD_DATA + DETERMINISTIC, after_step, path)


@pytest.mark.gpu(1)
@pytest.mark.parametrize("name", ["train_single.py", *DISTRIBUTED])
def test_under_plain_python(name):
    script = edited(name, after_step="assert optimizer.param_groups[0]['params'][0].is_cuda")
    output = run(words("python", script, "--out", "out"))
    assert accuracy(output) >= 0.75 and "Warning" not in output
    assert {tensor.device.type for tensor in load("out/model.pt").values()} == {"cpu"}


@pytest.mark.gpu(1)
def test_two_nccl_ranks_match_one():
    script, epoch = TEMPLATES / "train_ddp.py", ("--epochs", 1)
    assert "cuda:0, nccl" in torchrun(1, script, *epoch, "--batch-size", 64, "--out", "one")
    output = run(*sharing_the_gpu(two_nodes(script, *epoch, "--out", "two")), timeout=120)
    assert output.count("cuda:0, nccl") == 2 and "/1000)" in output
    assert_same_model("one", "two", atol=1e-4)


@pytest.mark.gpu(1)
@pytest.mark.parametrize("name", RESUMABLE)
def test_a_compiled_model_learns_in_bf16(name):
    output = run(words("python", TEMPLATES / name, "--compile", "--precision", "bf16"))
    assert "cuda:0, nccl" in output and accuracy(output) >= 0.75


@pytest.mark.warm
@pytest.mark.gpu(1)
@pytest.mark.parametrize("name", DISTRIBUTED)
def test_more_ranks_than_gpus_is_an_error_that_names_the_fix(name):
    gpus = torch.cuda.device_count()
    message = f"{gpus + 1} ranks on .* {gpus} GPU.* Use --nproc-per-node={gpus}, or --device cpu"
    with pytest.raises(RankError, match=message):
        on_warm_ranks(TEMPLATES / name, "--out", "out", ranks=gpus + 1)
    assert not Path("out").exists()


@pytest.mark.warm
@pytest.mark.gpu(1)
def test_more_ranks_than_gpus_train_with_device_cpu(capsys):
    ranks = torch.cuda.device_count() + 1
    script = edited("train_ddp.py", data=AWKWARD_DATA)
    on_warm_ranks(script, "--epochs", 1, "--device", "cpu", ranks=ranks)
    output = capsys.readouterr().out
    assert output.count("cpu, gloo") == ranks and "/101)" in output


@pytest.mark.gpu(1)
def test_a_failing_nccl_rank_ends_both_nodes():
    script = edited("train_ddp.py", after_step="if (step, rank) == (9, 1): raise OSError('mine')")
    with Job() as job:
        agents = [job.start(command) for command in sharing_the_gpu(two_nodes(script))]
        job.wait_for(r"Root Cause[^$]*OSError: mine", timeout=120)
        job.wait_until(lambda: all(agent.poll() for agent in agents), 150)
        assert all(agent.poll() for agent in agents)
    assert not list(Path().rglob("model.pt"))


@pytest.mark.gpu(1)
@pytest.mark.parametrize("name", RESUMABLE)
def test_two_nccl_ranks_stop_and_resume_exactly(name):
    send_signal = f"if (step, rank) == (21, 1): os.kill(os.getpid(), {signal.SIGUSR1:d})"
    stopping = two_nodes(deterministic_variant(name, send_signal), *SHORT, "--out", "out")
    assert "Stopped by a signal" in run(*sharing_the_gpu(stopping), fails=True, timeout=120)
    for out in ("uninterrupted", "out"):
        output = run(
            *sharing_the_gpu(two_nodes(deterministic_variant(name), *SHORT, "--out", out)),
            timeout=120,
        )
    assert "at epoch 1, step 5" in output and output.count("cuda:0, nccl") == 2
    assert_same_model("out", "uninterrupted")


@pytest.mark.gpu(1)
def test_two_nccl_ranks_resume_exactly_after_a_kill():
    name = "train_resumable.py"
    script = deterministic_variant(name, kill_rank_1_once(after=25))
    agents = two_restarting_nodes(script, *SHORT, "--save-every", 7, "--out", "out")
    output = run(*sharing_the_gpu(agents), timeout=200)
    assert re.findall("Resuming .* at (.*),", output) == ["epoch 1, step 7"]
    run(
        *sharing_the_gpu(two_nodes(deterministic_variant(name), *SHORT, "--out", "uninterrupted")),
        timeout=120,
    )
    assert_same_model("out", "uninterrupted")


@pytest.mark.gpu(1)
def test_a_snapshot_moves_between_the_gpu_and_the_cpu():
    script = TEMPLATES / "train_resumable.py"
    for epochs, hide_gpu in enumerate(["", "CUDA_VISIBLE_DEVICES=", ""], start=1):
        output = run(f"{hide_gpu} {words('python', script, '--epochs', epochs)}")
        assert ("cpu, gloo" if hide_gpu else "cuda:0, nccl") in output
        assert re.findall(r"Epoch (\d) \|", output) == [str(epochs - 1)]
    assert accuracy(output) >= 0.75


ON_A_GPU = "assert optimizer.param_groups[0]['params'][0].device.index == rank"
one_and_two = pytest.mark.parametrize(
    "ranks", [pytest.param(n, marks=pytest.mark.gpu(n)) for n in (1, 2)]
)


@pytest.mark.warm
@pytest.mark.parametrize(
    "name, ranks",
    [
        pytest.param("train_single.py", 1, marks=pytest.mark.gpu(1)),
        pytest.param("train_ddp.py", 1, marks=pytest.mark.gpu(1)),
        pytest.param("train_ddp.py", 2, marks=pytest.mark.gpu(2)),
    ],
)
def test_with_a_gpu_for_each_rank(name, ranks, capsys):
    on_warm_ranks(deterministic_variant(name, ON_A_GPU), "--epochs", 1, "--out", "out", ranks=ranks)
    assert "/101)" in capsys.readouterr().out
    assert all(tensor.is_cpu for tensor in load("out/model.pt").values())


@pytest.mark.warm
@one_and_two
@pytest.mark.parametrize("name", RESUMABLE)
def test_with_a_gpu_for_each_rank_a_stopped_run_resumes_exactly(name, ranks, capsys):
    send_signal = f"if (step, rank) == (5, {ranks - 1}): os.kill(os.getpid(), {signal.SIGUSR1:d})"
    with pytest.raises(RankError, match="Stopped by a signal"):
        on_warm_ranks(
            deterministic_variant(name, send_signal), "--epochs", 2, "--out", "out", ranks=ranks
        )
    for out in ("uninterrupted", "out"):
        on_warm_ranks(
            deterministic_variant(name, ON_A_GPU), "--epochs", 2, "--out", out, ranks=ranks
        )
    assert "at epoch 0, step 5" in capsys.readouterr().out
    assert_same_model("out", "uninterrupted")


@pytest.mark.warm
@pytest.mark.parametrize(
    "name, ranks",
    [
        pytest.param("train_resumable.py", 1, marks=pytest.mark.gpu(1)),
        pytest.param("train_streaming.py", 2, marks=[pytest.mark.gpu(2), needs_webdataset]),
    ],
)
def test_an_fp16_run_resumes_exactly_with_its_loss_scale(name, ranks, capsys):
    def train(out, after_step):
        flags = "--epochs", 1, "--precision", "fp16", "--workers", 0, "--out", out
        on_warm_ranks(deterministic_variant(name, after_step), *flags, ranks=ranks)

    with pytest.raises(RankError, match="Stopped by a signal"):
        train("out", f"if step == 5: os.kill(os.getpid(), {signal.SIGUSR1:d})")
    train("out", ON_A_GPU)
    train("uninterrupted", ON_A_GPU)
    assert re.search("Resuming .* at epoch 0, step [1-9]", capsys.readouterr().out)
    assert_same_model("out", "uninterrupted")
    scaler = load("out/snapshot.pt")["scaler"]
    assert scaler["scale"] > 1 and scaler == load("uninterrupted/snapshot.pt")["scaler"]


def count_syncs(caught_warnings):
    return sum("synchronizing CUDA" in str(warning.message) for warning in caught_warnings)


def observe_forward_passes(script, flags):
    """Run the template, and return a record of each batch that went through its model."""
    records = []
    loads = []
    iterate = DataLoader.__iter__

    def observe_loader(loader):
        for batch in iterate(loader):
            loads.append((loader, batch))
            yield batch

    def observe_model(module, _inputs, logits):
        if isinstance(module, torch.nn.Sequential):
            loader, batch = loads.pop()
            record = {
                "training": module.training,
                "syncs": count_syncs(caught),
                "workers": loader.num_workers,
                "pinned": all(tensor.is_pinned() for tensor in batch),
                "on_gpu": logits.is_cuda,
                "dtype": logits.dtype,
            }
            records.append(record)

    DataLoader.__iter__ = observe_loader
    torch.nn.modules.module.register_module_forward_hook(observe_model)
    main = runpy.run_path(script)["main"]
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        main(flags)
    return records


@pytest.mark.warm
@pytest.mark.gpu(1)
@pytest.mark.parametrize(
    "name, precision",
    [
        ("train_single.py", "fp32"),
        ("train_ddp.py", "fp32"),
        ("train_ddp.py", "bf16"),
        ("train_resumable.py", "fp32"),
        ("train_resumable.py", "bf16"),
        pytest.param("train_streaming.py", "fp32", marks=needs_webdataset),
        pytest.param("train_streaming.py", "bf16", marks=needs_webdataset),
    ],
)
def test_by_default_workers_load_pinned_batches_and_the_host_rarely_waits(name, precision):
    """A copy without non_blocking=True makes the host wait too, so the same count finds it."""
    flags = ["--epochs=1", "--batch-size=8"]
    if precision != "fp32":
        flags.append(f"--precision={precision}")
    (records,) = launch(observe_forward_passes, edited(name, data=AWKWARD_DATA), flags, nprocs=1)

    training = [record for record in records if record["training"]]
    evaluation = [record for record in records if not record["training"]]
    assert len(training) == 128 and len(evaluation) >= 13
    # The progress lines have to read the loss, so a count of 0 would mean that nothing was counted.
    assert 0 < training[-1]["syncs"] - training[0]["syncs"] <= len(training) / 10
    assert evaluation[-1]["syncs"] == evaluation[0]["syncs"]
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    for record in records:
        assert record["workers"] > 0 and record["pinned"]
        assert record["on_gpu"] and record["dtype"] == dtype


LM_STEPS = 24
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def on_gpus(ranks, *values, warm=False):
    marks = [pytest.mark.gpu(ranks), pytest.mark.warm] if warm else [pytest.mark.gpu(ranks)]
    return pytest.param(ranks, *values, marks=marks)


def train_with_and_without_a_stop(script, flags, folder):
    """Train into out/, with a stop after step 5, and then into uninterrupted/.

    Return the logits' devices and dtypes, and in how many of the last 20 steps the host waited.
    """
    logit_types = set()
    syncs_by_step = []

    def observe_layer(module, _inputs, output):
        if isinstance(module, torch.nn.Linear) and module.out_features >= 256:
            logit_types.add((str(output.device), output.dtype))

    def observe_step(*_):
        syncs_by_step.append(count_syncs(caught))
        if len(syncs_by_step) == 5:
            os.kill(os.getpid(), signal.SIGUSR1)

    main = runpy.run_path(str(script))["main"]
    flags = list(map(str, flags))
    layer_hook = torch.nn.modules.module.register_module_forward_hook(observe_layer)
    register_optimizer_step_post_hook(observe_step)
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(SystemExit, match="Stopped by a signal"):
            main([*flags, f"--out={folder}/out"])
        main([*flags, f"--out={folder}/out"])
        main([*flags, f"--out={folder}/uninterrupted"])
    torch.cuda.set_sync_debug_mode("default")
    layer_hook.remove()
    assert len(syncs_by_step) == 2 * LM_STEPS
    return logit_types, sum(after > before for before, after in pairwise(syncs_by_step[-21:]))


def check_language_model_runs(observations, precision, rarely_waits=True):
    for rank, (logit_types, waiting_steps) in enumerate(observations):
        assert logit_types == {(f"cuda:{rank}", DTYPES[precision])}
        # Logging has to read the loss, so a count of 0 would mean that nothing was counted.
        assert waiting_steps > 0
        if rarely_waits:
            assert waiting_steps <= 2
    resumed = load("out/snapshot.pt")
    uninterrupted = load("uninterrupted/snapshot.pt")
    torch.testing.assert_close(resumed["model"], uninterrupted["model"], atol=0, rtol=0)
    assert resumed["scaler"] == uninterrupted["scaler"]
    assert bool(resumed["scaler"]) == (precision == "fp16")
    losses = logged("loss")
    assert losses[-1] < losses[0] - 1


def logged(name):
    records = map(json.loads, Path("out/metrics.jsonl").read_text().splitlines())
    return [record[name] for record in records if name in record]


LM_FLAGS = [*TINY_GPT, "--text", ROOT / "tests/formats/v1/train_lm/text.txt", "--steps", LM_STEPS]


@pytest.mark.parametrize(
    "ranks, precision",
    [
        on_gpus(1, "fp32"),
        on_gpus(1, "bf16", warm=True),
        on_gpus(1, "fp16"),
        on_gpus(2, "bf16"),
        on_gpus(2, "fp16", warm=True),
    ],
)
def test_pretraining_rarely_waits_resumes_exactly_and_generates(ranks, precision, capsys):
    script = edited("train_lm.py", GPT_WITH_DROPOUT, DETERMINISTIC)
    flags = [*LM_FLAGS, "--accumulate", 2, "--log-every", 10, "--precision", precision]
    observations = launch(train_with_and_without_a_stop, script, flags, Path.cwd(), nprocs=ranks)

    check_language_model_runs(observations, precision)
    assert logged("test_loss")[-1] < logged("loss")[0] - 1
    assert all(tensor.is_cpu for tensor in load("out/model.pt").values())
    capsys.readouterr()
    on_warm_ranks(script, "--generate=Once", "--max-new-tokens=40", "--out=out", ranks=1)
    assert re.search(r"(?s)Once.{30}", capsys.readouterr().out)


@pytest.mark.gpu(1)
def test_compiled_pretraining_learns_in_bf16_and_generates_on_the_cpu():
    script = TEMPLATES / "train_lm.py"
    flags = [*LM_FLAGS, "--eval-every", 10, "--compile", "--precision", "bf16", "--out", "out"]
    assert "cuda:0, nccl" in run(words("python", script, *flags), timeout=400)
    test_losses = logged("test_loss")
    assert len(test_losses) == 3 and test_losses[-1] < logged("loss")[0] - 1
    output = run(words("python", script, "--generate=Once", "--device=cpu", "--out=out"))
    assert re.search(r"(?s)Once.{30}", output)


def fine_tune_and_answer(script, flags, folder):
    """Importing transformers takes seconds, so everything that needs it happens in these ranks."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    from transformers import AutoModelForCausalLM, AutoTokenizer

    rank = int(os.environ["RANK"])
    os.mkdir(f"rank{rank}")
    os.chdir(f"rank{rank}")
    questions = [each["messages"][0]["content"] for each in random_chats(4 * LM_STEPS)]
    data = write_chats([chat(question, "Yes") for question in questions])
    flags = ["--model", save_tiny_model(), "--data", data, *flags]
    observation = train_with_and_without_a_stop(script, flags, folder)
    if rank > 0:  # Rank 0 may still be saving the model.
        return observation, None

    tokenizer = AutoTokenizer.from_pretrained(folder / "out/model")
    model = AutoModelForCausalLM.from_pretrained(folder / "out/model", use_kernels=False).cuda()
    prompt = tokenizer.apply_chat_template(
        chat("cat")["messages"], add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    tokens = model.generate(**prompt.to("cuda"), max_new_tokens=8, do_sample=False)
    answer = tokens[0, prompt["input_ids"].shape[1] :].tolist()
    return observation, tokenizer.decode(answer, skip_special_tokens=True)


@needs_transformers
@pytest.mark.parametrize(
    "ranks, precision, checkpointing",
    [
        on_gpus(1, "fp32", False),
        on_gpus(1, "bf16", False, warm=True),
        on_gpus(1, "bf16", True),
        on_gpus(1, "fp16", False),
        on_gpus(2, "bf16", False),
        on_gpus(2, "fp16", True),
    ],
)
def test_fine_tuning_rarely_waits_resumes_exactly_and_answers(ranks, precision, checkpointing):
    script = Path(edited("finetune_lm.py", data=DETERMINISTIC)).absolute()
    flags = ["--epochs", 1, "--batch-size", 4 // ranks, "--lr", 0.02, "--precision", precision]
    if checkpointing:
        flags.append("--activation-checkpointing")
    results = launch(fine_tune_and_answer, script, flags, Path.cwd(), nprocs=ranks)

    observations, answers = zip(*results)
    # With checkpointing, transformers looks for packed samples in every forward pass, and waits.
    check_language_model_runs(observations, precision, rarely_waits=not checkpointing)
    assert answers[0] == "Yes"
