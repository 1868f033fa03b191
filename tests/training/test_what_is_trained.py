"""Whatever is trained is averaged, zeroed and saved; what fit cannot do is rejected at once."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from ddp_tutorial import UsageError, evaluate, fit
from support import load
from support.training import on_ranks, plain_batches, tiny

SHORT = {"epochs": 2, "global_batch_size": 6}


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_weights_outside_the_model_and_unfrozen_in_mid_epoch_match_a_plain_loop(ranks):
    def build():
        model, data, _ = tiny()
        model[1].p = 0
        model[0].requires_grad_(False)
        head, unused = nn.Linear(3, 3), nn.Parameter(torch.ones(1))
        weights = [*model.parameters(), *head.parameters(), unused]
        optimizer = torch.optim.AdamW(weights, lr=0.01, weight_decay=0.5)
        steps = []

        def after_step(*_):
            steps.append(1)
            model[0].requires_grad_(len(steps) >= 2)
            model[3].bias.requires_grad_(len(steps) < 5)

        def loss_fn(outputs, labels):
            return cross_entropy(head(outputs), labels, reduction="none")

        optimizer.register_step_post_hook(after_step)
        return model, data, optimizer, loss_fn, weights

    model, data, optimizer, loss_fn, expected = build()
    for rows in plain_batches(24, 6, epochs=2):
        optimizer.zero_grad()
        loss_fn(model(data[rows][0]), data[rows][1]).mean().backward()
        nn.utils.clip_grad_norm_(expected, 0.1)
        optimizer.step()

    def run():
        model, data, optimizer, loss_fn, weights = build()
        weights[-2].data += dist.get_rank()  # fit must give the ranks the same start.
        fit(model, data, optimizer, loss_fn=loss_fn, clip_norm=0.1, accumulation_steps=2, **SHORT)
        return weights

    for weights in on_ranks(run, ranks):
        torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)
        assert weights[-1] == 1


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_an_unused_weight_is_named_before_any_step_or_else_handled(micro_batches):
    def run():
        model, data, optimizer = tiny()
        model.spare = nn.Parameter(torch.ones(1))
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(UsageError, match="spare got no gradient.*find_unused_parameters"):
            fit(model, data, optimizer, accumulation_steps=micro_batches, **SHORT)
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
        fit(
            model,
            data,
            optimizer,
            accumulation_steps=micro_batches,
            find_unused_parameters=True,
            **SHORT,
        )
        assert not torch.equal(model[0].weight, before["0.weight"])
        return model.state_dict()

    torch.testing.assert_close(*on_ranks(run, 2), atol=0, rtol=0)


def test_only_layers_that_were_frozen_on_purpose_stay_in_eval():
    backbone = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()).requires_grad_(False)
    model = nn.Sequential(backbone, nn.Dropout(), nn.BatchNorm1d(4), nn.Linear(4, 3)).eval()
    seen = set()
    model.register_forward_hook(lambda *_: seen.add(tuple(m.training for m in model.modules())))
    options = {"on_epoch": lambda *_: model.eval(), **SHORT}
    fit(model, tiny()[1], torch.optim.SGD(model.parameters(), 0.1), **options)
    assert seen == {(True, False, False, False, True, True, True)}
    assert not backbone[0].running_mean.any() and model[2].running_mean.any()


def test_a_wholly_frozen_model_stays_in_eval_while_a_temperature_is_fitted():
    model, data, _ = tiny()
    model.requires_grad_(False).eval()
    temperature = nn.Parameter(torch.ones(()))

    def loss_fn(outputs, labels):
        assert not model[1].training
        return cross_entropy(outputs / temperature, labels, reduction="none")

    fit(model, data, torch.optim.SGD([temperature], 0.1), loss_fn=loss_fn, **SHORT)
    assert temperature != 1


def test_frozen_batch_norm_may_have_one_sample_and_no_weights():
    model = nn.Sequential(nn.BatchNorm1d(4, affine=False).eval(), nn.Linear(4, 3))
    fit(model, tiny()[1], torch.optim.SGD(model.parameters(), 0.1), epochs=1, global_batch_size=1)
    assert not model[0].running_mean.any()


def test_fused_sgd_has_true_momentum_after_skipped_steps_and_for_late_weights():
    def run(fused):
        model, data, _ = tiny()
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=fused)
        fit(
            model,
            data,
            optimizer,
            precision="fp16",
            loss_fn=lambda *pair: 30 * cross_entropy(*pair, reduction="none"),
            on_epoch=lambda *_: model.requires_grad_(True),
            out=str(fused),
            **SHORT | {"epochs": 4},
        )
        assert load(f"{fused}/snapshot.pt")["scaler"]["scale"] < 2**15
        return model.state_dict()

    def compare():
        torch.use_deterministic_algorithms(True)  # Fills uninitialised memory with NaN.
        torch.testing.assert_close(run(True), run(False), atol=1e-4, rtol=0)

    on_ranks(compare, 1)


@pytest.mark.parametrize("epochs", [1, 100])
def test_a_run_whose_steps_are_all_skipped_stops(epochs):
    def loss_fn(outputs, labels):
        return (outputs * 0).sum(1).sqrt() + 1

    with pytest.raises(UsageError, match=r"nothing is learnt \(step \d\d?\)"):
        fit(*tiny(), loss_fn=loss_fn, precision="fp16", **SHORT | {"epochs": epochs})


def test_a_mask_may_be_infinite_but_a_statistic_or_a_moment_may_not_become_so():
    model, data, optimizer = tiny()
    model.register_buffer("mask", torch.tensor(-torch.inf))
    model.register_buffer("statistic", torch.tensor(1.0))
    fit(model, data, optimizer, out="out", **SHORT | {"epochs": 1})
    model.register_forward_pre_hook(lambda *_: setattr(model, "statistic", model.statistic * 1e30))
    with pytest.raises(UsageError, match="buffer statistic is not finite"):
        fit(model, data, optimizer, out="out", **SHORT)
    assert load("out/snapshot.pt")["step"] == 4

    model, data, _ = tiny()
    with pytest.raises(UsageError, match="optimizer's state is not finite"):
        optimizer = torch.optim.Adam(model.parameters())
        fit(model, data, optimizer, loss_fn=lambda y, t: y[:, 0] * 1e25, **SHORT)


class Rows(IterableDataset):
    def __iter__(self):
        return iter(tiny()[1])

    def __len__(self):
        return 24


class Huge:
    def __len__(self):
        return 10**10

    def __getitem__(self, index):
        return torch.zeros(4), 0


class Unsafe:
    def state_dict(self):
        return {"path": os.stat(".")}

    def load_state_dict(self, state):
        pass


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), 0.1, **options)


lr = torch.optim.lr_scheduler
UNSUPPORTED = {
    "needs a closure": lambda model: {"optimizer": torch.optim.LBFGS(model.parameters())},
    "one optimizer": lambda model: {"optimizer": [sgd(model)]},
    "from this model's parameters": lambda model: {"optimizer": sgd(copy.deepcopy(model))},
    "unfreeze": lambda model: {"model": model.requires_grad_(False)},
    "another optimizer": lambda model: {"scheduler": lr.StepLR(sgd(model), 1)},
    "the run needs 8": lambda model: {
        "optimizer": (optimizer := sgd(model)),
        "scheduler": lr.OneCycleLR(optimizer, 0.1, total_steps=5),
    },
    "dampening": lambda model: {
        "optimizer": sgd(model, momentum=0.9, dampening=0.1, fused=True),
        "precision": "fp16",
    },
    "model.float": lambda model: {"optimizer": sgd(nn.Linear(4, 3).half()), "precision": "fp16"},
    "is uninitialized": lambda model: {"model": nn.Linear(4, 3, device="meta")},
    "dataset is a Rows": lambda model: {"dataset": Rows()},
    "limit is 4,294,967,296": lambda model: {"dataset": Huge()},
    "test set is a Rows": lambda model: {"test_set": Rows()},
    "test set is a DataLoader": lambda model: {"test_set": DataLoader(tiny()[1])},
    "at least one sample": lambda model: {"test_set": []},
    "must be a pair": lambda model: {"test_set": TensorDataset(torch.ones(5, 4))},
    "needs state_dict": lambda model: {"extra_state": {"best": 0.5}},
    "cannot be loaded safely": lambda model: {"extra_state": {"odd": Unsafe()}},
}


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_what_fit_cannot_do_is_rejected_before_the_first_step(message):
    model, data, optimizer = tiny()
    before = copy.deepcopy(model.state_dict())
    arguments = {"model": model, "dataset": data, "optimizer": optimizer, "out": "out", **SHORT}
    with pytest.raises(UsageError, match=message):
        fit(**arguments | UNSUPPORTED[message](model))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_sharded_models_and_optimizers_are_rejected():
    def run():
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model, data, _ = tiny()
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        with pytest.raises(UsageError, match="sharded optimizer"):
            fit(model, data, zero, out="out", **SHORT)
        assert len(fit(model, data, zero, **SHORT)) == 8
        model = fully_shard(tiny()[0], mesh=dist.init_device_mesh("cpu", (2,)))
        with pytest.raises(UsageError, match="as by FSDP"):
            fit(model, data, sgd(model), **SHORT)
        with pytest.raises(UsageError, match="as by FSDP"):
            evaluate(model, data)

    on_ranks(run, 2)


def test_a_lazy_model_trains_and_resumes_alone():
    for epochs in (1, 2):
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 3))
        log = fit(model, tiny()[1], sgd(model), out="out", **SHORT | {"epochs": epochs})
    assert len(log) == model[1].num_batches_tracked == 8
