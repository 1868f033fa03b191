import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset, TensorDataset

from ddp_tutorial import (
    UsageError,
    evaluate,
    launch,
    load_images,
    make_model,
    process_group,
    train_epoch,
)


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_any_number_of_ranks_gives_the_result_of_one_process(ranks):
    torch.manual_seed(0)
    model, data = make_model(), load_images(split="test")
    train_epoch(model, DataLoader(data, 32), torch.optim.SGD(model.parameters(), 0.1), "cpu")
    counts = (1000, 129, 5, 1)

    def evaluate_on_rank():
        with process_group(device="cpu"):
            wrapped = DistributedDataParallel(model)
            return [evaluate(wrapped, Subset(data, range(count))) for count in counts]

    for results in launch(evaluate_on_rank, nprocs=ranks):
        for count, result in zip(counts, results, strict=True):
            logits, labels = model(data.pixels[:count] / 255), data.labels[:count]
            assert result.count == count
            assert result.accuracy == (logits.argmax(1) == labels).sum().item() / count
            assert result.loss == pytest.approx(nn.functional.cross_entropy(logits, labels).item())


def test_rank_0s_buffers_are_used_and_nothing_is_disturbed():
    data = TensorDataset(torch.randn(300, 4), torch.randint(4, (300,)))

    def evaluate_on_rank():
        with process_group(device="cpu") as world:
            model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout().eval())
            model[0].running_mean[0] = 5 * world.rank
            model.register_buffer("positions", torch.arange(4).expand(3, 4))
            state = torch.get_rng_state()
            result = evaluate(model, data)
            assert model[0].running_mean[0] == 5 * world.rank
            assert [module.training for module in model] == [True, False]
            assert torch.equal(state, torch.get_rng_state())
            return result.accuracy

    assert launch(evaluate_on_rank) == [evaluate(nn.BatchNorm1d(4), data).accuracy] * 2


def test_a_custom_loss():
    data = TensorDataset(torch.zeros(5, 2), torch.full((5, 2), 3.0))
    result = evaluate(nn.Identity(), data, loss_fn=nn.MSELoss(reduction="none"))
    assert str(result) == "loss 9.0000 over 5 samples"
    with pytest.raises(UsageError, match="one loss per sample"):
        evaluate(nn.Identity(), data, loss_fn=nn.MSELoss())
    with pytest.raises(UsageError, match="at least one sample"):
        evaluate(nn.Identity(), [])


def test_an_epochs_loss_is_a_mean_over_samples():
    model, data = make_model(), Subset(load_images(), range(33))
    epoch = train_epoch(model, DataLoader(data, 32), torch.optim.SGD(model.parameters(), 0), "cpu")
    assert epoch.steps == 2 and epoch.loss == pytest.approx(evaluate(model, data).loss)
