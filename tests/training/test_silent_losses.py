"""Losses that would silently train the wrong thing are rejected, and similar ones are not."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ddp_tutorial import UsageError, evaluate, fit, train_epoch

BATCH_SIZE = 4
SAMPLES = 8


def with_fit(model, data, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    log = fit(model, data, optimizer, epochs=1, global_batch_size=BATCH_SIZE, **options)
    return sum(record["loss"] for record in log) / len(log)


def with_train_epoch(model, data, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    return train_epoch(model, DataLoader(data, BATCH_SIZE), optimizer, "cpu", **options).loss


def with_evaluate(model, data, **options):
    return evaluate(model, data, batch_size=BATCH_SIZE, **options).loss


@pytest.fixture(params=[with_fit, with_train_epoch, with_evaluate])
def mean_loss(request):
    torch.manual_seed(0)
    return request.param


def model_and_data(output_shape, labels):
    width = torch.Size(output_shape).numel()
    reshape = nn.Unflatten(1, output_shape) if output_shape else nn.Flatten(0)
    model = nn.Sequential(nn.Linear(3, width), reshape)
    return model, TensorDataset(torch.randn(SAMPLES, 3), labels)


def squared_error(outputs, labels):
    return (outputs - labels) ** 2


def gaussian_loss(outputs, labels):
    mean, log_std = outputs.chunk(2, dim=1)
    return -torch.distributions.Normal(mean, log_std.exp()).log_prob(labels)


@pytest.mark.filterwarnings("ignore:Using a target size", "ignore:.*jit.script")
@pytest.mark.parametrize(
    "output_shape, label_shape, make_loss_fn",
    [
        ((1,), (), lambda: squared_error),
        ((), (1,), lambda: squared_error),
        ((1, 2, 2), (2, 2), lambda: squared_error),
        ((1,), (), lambda: partial(F.mse_loss, reduction="none")),
        ((1,), (), lambda: lambda y, t: (y.sigmoid() - t.double() / 2).abs().mean(dim=1)),
        ((2,), (), lambda: gaussian_loss),
        ((1,), (), lambda: torch.jit.script(nn.L1Loss(reduction="none"))),
    ],
)
def test_a_loss_that_broadcasts_across_the_batch_is_rejected(
    mean_loss, output_shape, label_shape, make_loss_fn
):
    model, data = model_and_data(output_shape, torch.randn(SAMPLES, *label_shape))
    with pytest.raises(UsageError, match="every sample's label.*squeeze"):
        mean_loss(model, data, loss_fn=make_loss_fn())


QUANTILES = torch.linspace(0.2, 0.8, BATCH_SIZE)


@pytest.mark.parametrize(
    "output_shape, loss_fn",
    [
        ((1,), lambda y, t: squared_error(y.squeeze(1), t)),
        ((BATCH_SIZE,), lambda y, t: squared_error(y, t[:, None])),
        ((1,), lambda y, t: (y - t[:, None]).abs() * QUANTILES),
    ],
)
def test_a_loss_that_only_happens_to_be_square_is_accepted(mean_loss, output_shape, loss_fn):
    model, data = model_and_data(output_shape, torch.randn(SAMPLES))
    inputs, labels = data.tensors
    expected = loss_fn(model(inputs), labels).mean().item()
    assert mean_loss(model, data, loss_fn=loss_fn) == pytest.approx(expected)


def test_a_ranking_loss_may_compare_all_pairs(mean_loss):
    def ranking_loss(outputs, labels):
        is_greater = labels[:, None] > labels
        return (F.softplus(outputs - outputs[:, None]) * is_greater).mean(dim=1)

    model, data = model_and_data((), torch.randn(SAMPLES))
    assert mean_loss(model, data, loss_fn=ranking_loss) > 0


@pytest.mark.parametrize(
    "output_shape, labels",
    [
        ((1,), torch.linspace(-1, 1, SAMPLES)[:, None]),
        ((1,), torch.zeros(SAMPLES, dtype=torch.long)),
        ((), torch.linspace(0, 1, SAMPLES)),
        ((2,), torch.tensor([[1.5, -0.5]] * SAMPLES)),
        ((3,), torch.tensor([[1.0, 0.0, 1.0]] * SAMPLES)),
        ((3,), torch.ones(SAMPLES)),
    ],
    ids=["regression", "one logit", "no class axis", "two targets", "multi-label", "float indices"],
)
def test_the_default_loss_rejects_other_tasks(mean_loss, output_shape, labels):
    with pytest.raises(UsageError, match="ross-entropy.*MSELoss.*BCEWithLogitsLoss"):
        mean_loss(*model_and_data(output_shape, labels))


def test_a_cross_entropy_of_the_users_own_also_needs_two_classes(mean_loss):
    model, data = model_and_data((1,), torch.rand(SAMPLES, 1))
    with pytest.raises(UsageError, match="always 0"):
        mean_loss(model, data, loss_fn=nn.CrossEntropyLoss(reduction="none"))


def test_the_default_loss_takes_class_probabilities(mean_loss):
    model, data = model_and_data((3,), torch.randn(SAMPLES, 3).softmax(dim=1))
    inputs, labels = data.tensors
    assert mean_loss(model, data) == pytest.approx(F.cross_entropy(model(inputs), labels).item())
