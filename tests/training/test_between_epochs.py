"""on_epoch, extra_state, late signals and changed settings, across a stop."""

import os
import random
import signal
import zipfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from ddp_tutorial import RankError, UsageError, fit
from ddp_tutorial.training.signals import catch_stop_signals
from support import load
from support.training import kill_in_step, on_ranks, tiny, without_timings

SHORT = {"epochs": 2, "global_batch_size": 8}


def run_with_invasive_on_epoch(out, kill_step=None, kill_in_call=None):
    """Three steps an epoch, and an on_epoch that changes all that it can reach."""
    _, data, _ = tiny(samples=36)
    backbone = nn.Sequential(nn.Linear(4, 40), nn.BatchNorm1d(40)).requires_grad_(False).eval()
    model = nn.Sequential(backbone, nn.Dropout(0.1), nn.Linear(40, 7), nn.Linear(7, 3))
    model.register_buffer("gain", torch.ones(()), persistent=False)
    scale = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([*model[2:].parameters(), scale], lr=0.01)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    plateau = lr.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
    seen = nn.BatchNorm1d(3, affine=False)  # State that the loss itself updates.
    optimizer.register_step_post_hook(lambda *_: average.update_parameters(model))
    kill_in_step(optimizer, kill_step)

    def batch_loss(model, batch):
        outputs = model(batch[0]) * scale * model.gain
        seen(outputs.detach())
        return cross_entropy(outputs, batch[1], reduction="sum"), len(outputs)

    def on_epoch(epoch, result):
        everywhere = [None] * dist.get_world_size()
        dist.all_gather_object(everywhere, backbone[1].running_mean.tolist())
        assert everywhere[1:] == everywhere[:-1]
        if out:
            torch.testing.assert_close(load(f"{out}/snapshot.pt")["model"], model.state_dict())
        plateau.step(result.loss)
        model[1].p += 0.1 * random.random()  # Each rank draws its own, here and below.
        model.gain *= 0.9
        model[3].weight.data += 0.01 * torch.randn(3, 7)
        if epoch == kill_in_call:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        if epoch == 0:
            backbone.requires_grad_(True)
            optimizer.add_param_group({"params": list(backbone.parameters()), "lr": 0.001})
        if epoch == 2:
            backbone.requires_grad_(False).eval()
        if dist.get_rank() == 0:
            with open(f"calls-{out}", "a") as calls:
                calls.write(str(epoch))

    log = fit(
        model,
        data,
        optimizer,
        epochs=4,
        global_batch_size=12,
        batch_loss=batch_loss,
        extra_state={"average": average, "plateau": plateau, "seen": seen},
        on_epoch=on_epoch,
        save_every_steps=1,
        out=out,
    )
    states = [part.state_dict() for part in (model, average, seen)]
    return *states, scale.detach(), [(record["loss"], record["lr"]) for record in log]


def test_kills_before_in_and_after_an_invasive_on_epoch_change_nothing():
    uninterrupted = on_ranks(partial(run_with_invasive_on_epoch, None), 3)
    torch.testing.assert_close(uninterrupted[1][0], uninterrupted[0][0], atol=0, rtol=0)
    for kill in [{"kill_step": 4}, {"kill_in_call": 1}, {"kill_step": 3}, {"kill_step": 3}]:
        with pytest.raises(RankError, match="SIGKILL"):
            on_ranks(partial(run_with_invasive_on_epoch, "out", **kill), 3)
    assert load("out/snapshot.pt")["step"] == 10
    resumed = on_ranks(partial(run_with_invasive_on_epoch, "out"), 3)
    torch.testing.assert_close(resumed[0], uninterrupted[0], atol=0, rtol=0)
    assert Path("calls-out").read_text() == Path("calls-None").read_text() == "0123"


def test_an_on_epoch_that_changes_the_optimizer_of_one_rank_is_stopped():
    def run():
        model, data, optimizer = tiny()

        def on_epoch(*_):
            if dist.get_rank() == 0:
                optimizer.param_groups[0]["lr"] = 0.5

        with pytest.raises(UsageError, match="lr is 0.5 on rank 0 but 0.1 on rank 1"):
            fit(model, data, optimizer, on_epoch=on_epoch, **SHORT)

    on_ranks(run, 2)


def test_a_weight_that_on_epoch_parametrizes_is_still_averaged():
    def run():
        model, data, optimizer = tiny()
        model[1].p = 0

        def on_epoch(epoch, _):
            if epoch == 0:
                nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh())

        fit(model, data, optimizer, on_epoch=on_epoch, find_unused_parameters=True, **SHORT)
        return model.state_dict()

    torch.testing.assert_close(on_ranks(run, 2)[0], run(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.__delitem__(4),
        lambda model: model.append(nn.Tanh()),
        lambda model: prune.l1_unstructured(model[0], "weight", 0.2),
    ],
)
def test_a_model_that_on_epoch_rebuilt_resumes_once_the_script_builds_it_that_way(change):
    def run(out, epochs, rebuilt=False):
        model, data, _ = tiny()
        model.append(nn.Softsign())
        if rebuilt:
            change(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def on_epoch(epoch, _):
            if epoch == 0:
                change(model)

        return fit(model, data, optimizer, out=out, on_epoch=on_epoch, **SHORT | {"epochs": epochs})

    run("out", 1)
    with pytest.raises(UsageError, match="build the model that way|absent in the snapshot"):
        run("out", 2)
    assert without_timings(run("out", 2, rebuilt=True)) == without_timings(run(None, 2))


def test_changes_made_in_place_are_restored_or_named(capsys):
    def run(epochs):
        model, data, optimizer = tiny()
        model.register_buffer("gain", torch.ones(()), persistent=False)
        model.register_buffer("grows", torch.ones(1))  # As quantization's scales do.
        model.register_load_state_dict_pre_hook(lambda *_: model.grows.resize_(2) * 0)
        model.config = SimpleNamespace(width=1)

        def on_epoch(*_):
            model.gain.data.mul_(0.5)
            model.grows.resize_(2).fill_(1)
            model.config.width += 1

        fit(model, data, optimizer, out="out", on_epoch=on_epoch, **SHORT | {"epochs": epochs})
        return model.gain

    assert (run(1), run(2)) == (0.5, 0.25)
    assert "so not restored: config" in capsys.readouterr().out


@pytest.mark.parametrize(
    "first, second",
    [
        (partial(lr.CosineAnnealingLR, T_max=2), partial(lr.CosineAnnealingLR, T_max=30)),
        (partial(lr.StepLR, step_size=1, gamma=0.5), partial(lr.ExponentialLR, gamma=0.5)),
        (
            lambda o: lr.ChainedScheduler([lr.LinearLR(o), lr.StepLR(o, 1)]),
            lambda o: lr.ChainedScheduler([lr.LinearLR(o)]),
        ),
    ],
)
def test_a_changed_schedule_in_extra_state_is_rejected(first, second):
    def run(schedule, epochs):
        model, data, optimizer = tiny()
        scheduler = schedule(optimizer)
        options = {"extra_state": {"epochs": scheduler}, "on_epoch": lambda *_: scheduler.step()}
        return fit(model, data, optimizer, out="out", **options, **SHORT | {"epochs": epochs})

    run(first, 1)
    with pytest.raises(UsageError, match="schedule's epochs.(T_max|class) is"):
        run(second, 2)
    assert len(run(first, 2)) == 6


def test_rank_0_alone_may_have_an_on_epoch():
    def run():
        calls = []
        on_epoch = (lambda epoch, _: calls.append(epoch)) if dist.get_rank() == 0 else None
        fit(*tiny(), out="out", on_epoch=on_epoch, **SHORT)
        return calls

    assert on_ranks(run, 2) == [[0, 1], []]


def test_odd_but_harmless_parts_are_left_alone(capsys):
    class ReadOnly(dict):
        __setitem__ = None

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(4, 5), nn.Linear(5, 3)
            self.config, self.loop = ReadOnly(width=5), []
            self.loop.append(self.loop)

        def forward(self, inputs):
            return self.head(self.lstm(inputs[None])[0][0])

    def run(epochs):
        torch.manual_seed(0)
        model = Recurrent()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options = {"on_epoch": lambda *_: model.lstm.reset_parameters(), "epochs": epochs}
        return fit(model, tiny()[1], optimizer, out="out", global_batch_size=8, **options)

    assert len(run(1)) == 3 and len(run(2)) == 6
    assert "Not in the snapshot" not in capsys.readouterr().out

    model, data, optimizer = tiny()
    optimizer.param_groups[0]["rule"], steps = lambda step: 0.1, []
    scheduler = SimpleNamespace(step=lambda: steps.append(1))
    fit(model, data, optimizer, scheduler=scheduler, on_epoch=print, **SHORT)
    assert len(steps) == 6


def test_what_a_snapshot_cannot_hold_is_rejected_or_named(capsys):
    def swap(*_):
        model[2] = nn.ReLU()
        model[0].register_forward_hook(lambda *_: None)

    model, data, optimizer = tiny()
    fit(model, data, optimizer, out="out", on_epoch=swap, **SHORT | {"epochs": 1})
    model, data, optimizer = tiny()
    with pytest.raises(UsageError, match="on_epoch replaced layer 2 with ReLU"):
        fit(model, data, optimizer, out="out", **SHORT)
    model[2] = nn.ReLU()
    fit(model, data, optimizer, out="out", **SHORT)
    assert "so not restored: 0._forward_hooks" in capsys.readouterr().out


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("epoch", [0, 1])
def test_a_signal_to_one_rank_in_on_epoch_stops_all_and_loses_no_call(number, epoch):
    def run(calls):
        def on_epoch(now, _):
            calls.append(now)
            if (now, dist.get_rank()) == (epoch, 1):
                os.kill(os.getpid(), number)

        with pytest.raises(SystemExit, match="143"):
            fit(*tiny(), out="out", save_every=5, on_epoch=on_epoch, **SHORT)
        assert load("out/snapshot.pt")["step"] == 3 * (epoch + 1)
        fit(*tiny(), out="out", on_epoch=on_epoch, **SHORT)
        return calls

    assert on_ranks(partial(run, []), 2) == [[0, 1]] * 2


def test_a_signal_after_the_last_sync_still_ends_the_process():
    with pytest.raises(SystemExit, match="143"), catch_stop_signals():
        signal.raise_signal(signal.SIGTERM)


def scheduled_run(schedule, epochs, **settings):
    model, data, _ = tiny()
    optimizer = torch.optim.SGD(model.parameters(), **{"lr": 0.1, "momentum": 0.9} | settings)
    options = {"epochs": epochs, "global_batch_size": 8, "out": "out"}
    return fit(model, data, optimizer, scheduler=schedule(optimizer), **options)


SCHEDULES = {
    "T_max": lambda steps, o: lr.CosineAnnealingLR(o, steps),
    "T_0": lambda steps, o: lr.CosineAnnealingWarmRestarts(o, steps),
    "total_steps": lambda steps, o: lr.OneCycleLR(o, 0.1, total_steps=steps),
    "milestones": lambda steps, o: lr.MultiStepLR(o, [steps // 2]),
    "1.T_max": lambda steps, o: lr.SequentialLR(
        o, [lr.LinearLR(o, total_iters=2), lr.CosineAnnealingLR(o, steps)], [2]
    ),
}


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize("setting", SCHEDULES)
def test_a_schedule_resumes_as_it_was_or_is_rejected(setting, first_release, capsys):
    scheduled_run(partial(SCHEDULES[setting], 6), epochs=1)
    if first_release:
        older = {
            key: value for key, value in load("out/snapshot.pt").items() if "tuning" not in key
        }
        torch.save(older, "out/snapshot.pt")
    with pytest.raises(UsageError, match=f"schedule's {setting} is .* in the snapshot but"):
        scheduled_run(partial(SCHEDULES[setting], 12), epochs=4)
    assert len(scheduled_run(partial(SCHEDULES[setting], 6), epochs=2)) == 6
    assert first_release or "overrides" not in capsys.readouterr().out


def test_a_schedule_that_is_a_function_takes_effect():
    scheduled_run(lambda o: lr.LambdaLR(o, lambda step: 1 - step / 6), epochs=1)
    log = scheduled_run(lambda o: lr.LambdaLR(o, lambda step: 1 - step / 12), epochs=4)
    assert log[-1]["lr"] == pytest.approx(0.1 / 12)


@pytest.mark.parametrize("schedule", [lambda o: None, lambda o: lr.ExponentialLR(o, 0.9)])
def test_a_saved_setting_that_overrides_the_script_is_named_with_the_way_to_change_it(
    schedule, capsys
):
    scheduled_run(schedule, epochs=1)
    scheduled_run(schedule, epochs=2)
    assert "overrides" not in capsys.readouterr().out
    scheduled_run(schedule, epochs=3, lr=0.01, weight_decay=0.5)
    printed = capsys.readouterr().out
    assert "lr stays 0.1, not 0.01" in printed and "weight_decay stays 0, not 0.5" in printed
    assert "To change that" in printed


def test_the_same_objects_resume_in_a_second_call(capsys):
    model, data, optimizer = tiny()
    options = {"scheduler": lr.CosineAnnealingWarmRestarts(optimizer, 3, 2), "out": "out"}
    for epochs in (1, 2, 4):
        log = fit(model, data, optimizer, **options, **SHORT | {"epochs": epochs})
    assert len(log) == 12 and "overrides" not in capsys.readouterr().out


def test_extra_state_and_optimizer_parameters_are_never_silently_lost(capsys):
    fit(*tiny(), out="out", **SHORT | {"epochs": 1})
    fit(*tiny(), out="out", extra_state={"teacher": nn.Linear(1, 1)}, **SHORT)
    assert "so not restored: extra_state['teacher']" in capsys.readouterr().out
    with pytest.raises(UsageError, match="'teacher' in extra_state"):
        fit(*tiny(), out="out", **SHORT)
    model, data, optimizer = tiny()
    optimizer.param_groups[0]["params"].pop()
    with pytest.raises(UsageError, match="optimizer has other parameters"):
        fit(model, data, optimizer, out="out", extra_state={"teacher": nn.Linear(1, 1)}, **SHORT)


def test_plain_compiled_and_partly_compiled_models_share_a_snapshot():
    def run(out, epochs, form):
        model, data, optimizer = tiny()
        if form == "part":
            model[0] = torch.compile(model[0], backend="eager")
        whole = torch.compile(model, backend="eager") if form == "whole" else model
        return fit(whole, data, optimizer, out=out, **SHORT | {"epochs": epochs})

    def in_turns():
        for epochs, form in enumerate(["whole", "part", "plain", "whole"], start=1):
            log = run("out", epochs, form)
            assert list(load("out/snapshot.pt")["model"]) == list(tiny()[0].state_dict())
        assert without_timings(log) == without_timings(run(None, 4, "plain"))

    on_ranks(in_turns, 2)


def test_a_flipped_bit_outside_the_checksummed_data_is_rejected_or_harmless():
    model, data, optimizer = tiny()
    fit(model, data, optimizer, out="out", **SHORT)
    path = Path("out/snapshot.pt")
    whole = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        entry = whole.rindex(b"PK\1\2", 0, whole.rindex(b"/data/0"))
        header = next(e.header_offset for e in archive.infolist() if e.filename.endswith("data/0"))
    offsets = [*range(entry, entry + 46), *range(header, header + 30), *range(-22, 0)]
    rng, rejected = random.Random(0), 0
    for offset, bit in [(entry + 38, 4), *((offset, rng.randrange(8)) for offset in offsets)]:
        damaged = bytearray(whole)
        damaged[offset] ^= 1 << bit
        path.write_bytes(damaged)
        again = tiny()
        try:
            fit(*again, out="out", **SHORT)
        except UsageError:
            rejected += 1
        else:
            torch.testing.assert_close(again[0].state_dict(), model.state_dict(), atol=0, rtol=0)
    assert rejected > 20
