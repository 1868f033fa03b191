"""Batches of any form, and metrics that leave out ignored labels."""

import copy
import json
import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, nll_loss
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from ddp_tutorial import UsageError, evaluate, fit, stream_shards, train_epoch, write_shards
from ddp_tutorial.training.tensors import to_device
from support.training import on_ranks, plain_batches, tiny

GENERATOR = torch.Generator().manual_seed(0)
TEXTS = [torch.randint(1, 9, (2 + number * 5 % 11,), generator=GENERATOR) for number in range(17)]


def padded(texts, ignored=-100):
    labels = pad_sequence(texts, batch_first=True, padding_value=ignored)
    return pad_sequence(texts, batch_first=True), labels


def small_language_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 9))


def next_token_losses(outputs, labels, **options):
    return cross_entropy(outputs[:, :-1].mT, labels[:, 1:], reduction="none", **options)


def sum_and_count(model, batch):
    losses = next_token_losses(model(batch["tokens"]), batch["labels"])
    return losses.sum(), int((batch["labels"][:, 1:] != -100).sum())


def plain_loop(model, mean_loss, samples, size):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for indices in plain_batches(samples, size, epochs=2):
        optimizer.zero_grad()
        loss = mean_loss(model, indices)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model.state_dict(), losses


def with_fit(model, data, size, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    log = fit(model, data, optimizer, epochs=2, global_batch_size=size, **options)
    return model.state_dict(), [record["loss"] for record in log]


def mean_over_tokens(model, indices):
    tokens, labels = padded([TEXTS[index] for index in indices])
    return cross_entropy(model(tokens)[:, :-1].mT, labels[:, 1:])


WAYS_TO_PAD = {
    "batch_loss": lambda: (
        TEXTS,
        {
            "batch_loss": sum_and_count,
            "collate_fn": lambda texts: dict(zip(("tokens", "labels"), padded(texts))),
        },
    ),
    "loss_fn": lambda: (TEXTS, {"loss_fn": next_token_losses, "collate_fn": padded}),
    "index 0": lambda: (
        TensorDataset(*padded(TEXTS, ignored=0)),
        {"loss_fn": partial(next_token_losses, ignore_index=0)},
    ),
    "flattened nll": lambda: (
        list(zip(*padded(TEXTS))),
        {
            "loss_fn": lambda outputs, labels: nll_loss(
                outputs[:, :-1].log_softmax(2).flatten(0, 1),
                labels[:, 1:].flatten(),
                reduction="none",
            ).view(len(labels), -1)
        },
    ),
}


# 17 texts in batches of 8 leave one text for the last step, so some ranks have none.
@pytest.mark.parametrize("way", WAYS_TO_PAD)
@pytest.mark.parametrize("ranks, micro_batches", [(1, 3), (2, 1), (3, 2)])
def test_padded_texts_train_and_evaluate_with_the_mean_over_tokens(way, ranks, micro_batches):
    expected = plain_loop(reference := small_language_model(), mean_over_tokens, 17, 8)

    def run():
        model, (data, options) = small_language_model(), WAYS_TO_PAD[way]()
        trained = with_fit(model, data, 8, accumulation_steps=micro_batches, **options)
        return trained, evaluate(model, data, batch_size=5, **options)

    for trained, evaluation in on_ranks(run, ranks):
        torch.testing.assert_close(trained, expected, atol=1e-5, rtol=0)
        assert evaluation.loss == pytest.approx(
            mean_over_tokens(reference, range(17)).item(), abs=1e-5
        )
        assert math.isnan(evaluation.accuracy)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_one_ignored_class_label_late_in_the_run(ranks):
    start, data, _ = tiny()
    start[1].p = 0
    inputs, labels = data.tensors
    labels[next(plain_batches(24, 24, 1))[-1]] = -100
    expected = plain_loop(
        copy.deepcopy(start),
        lambda model, rows: cross_entropy(model(inputs[rows]), labels[rows]),
        24,
        6,
    )
    for result in on_ranks(lambda: with_fit(start, data, 6), ranks):
        torch.testing.assert_close(result, expected, atol=1e-5, rtol=0)


def test_the_log_and_the_epoch_weigh_steps_by_their_counts():
    model, data, optimizer = tiny(lr=0)
    model[1].p = 0
    inputs, labels = data.tensors
    first, second, _ = plain_batches(24, 8, 1)
    labels[first], labels[second[:5]], epochs = -100, -100, []
    options = {"out": "out", "on_epoch": lambda _, epoch: epochs.append(epoch)}
    log = fit(model, data, optimizer, epochs=1, global_batch_size=8, **options)
    assert [record.get("count") for record in log] == [0, 3, None] and math.isnan(log[0]["loss"])
    assert json.loads(Path("out/log.jsonl").read_text().splitlines()[0])["loss"] is None
    epochs.append(train_epoch(model, DataLoader(data, 5), optimizer, "cpu"))
    truth = cross_entropy(model(inputs), labels).item()
    assert [epoch.loss for epoch in epochs] == pytest.approx([truth, truth])
    assert evaluate(model, data).count == 11

    labels[:] = -100
    assert math.isnan(evaluate(model, data).loss)
    with pytest.raises(UsageError, match="Every label in this epoch was ignored"):
        fit(model, data, optimizer, epochs=1, global_batch_size=8)


def pixel_losses(outputs, labels):
    return cross_entropy(outputs, labels, ignore_index=255, reduction="none")


@pytest.mark.filterwarnings("ignore:.*jit.script")
@pytest.mark.parametrize(
    "make_loss_fn",
    [
        lambda: lambda y, t: pixel_losses(y, t) + 0 * pixel_losses(y, y.argmax(1)),
        lambda: lambda y, t: pixel_losses(y, t).flatten(),
        lambda: torch.jit.script(nn.CrossEntropyLoss(ignore_index=255, reduction="none")),
    ],
)
def test_ignored_pixels_are_found_in_losses_of_several_forms(make_loss_fn):
    outputs, labels = torch.randn(6, 3, 2, 2), torch.tensor([[0, 255], [2, 255]]).repeat(6, 1, 1)
    evaluation = evaluate(nn.Identity(), TensorDataset(outputs, labels), loss_fn=make_loss_fn())
    assert evaluation.loss == pytest.approx(cross_entropy(outputs, labels, ignore_index=255).item())


def test_the_losses_of_a_16_bit_model_are_not_added_in_16_bits():
    model = nn.Linear(1, 2).half()
    model.bias.data[0] = 100
    data = TensorDataset(torch.zeros(1000, 1).half(), torch.ones(1000).long())
    (record,) = fit(
        model, data, torch.optim.SGD(model.parameters(), 0), epochs=1, global_batch_size=1000
    )
    assert record["loss"] == pytest.approx(evaluate(model, data).loss)


def test_a_target_of_minus_100_counts_in_regression():
    data = TensorDataset(torch.zeros(2), torch.tensor([-100, 0]))
    evaluation = evaluate(nn.Identity(), data, loss_fn=lambda y, t: (y - t).abs())
    assert (evaluation.loss, evaluation.count) == (50, 2)


@pytest.mark.parametrize(
    "outputs, labels",
    [
        (torch.ones(4, 1), [0, 1, 1, 0]),  # One logit.
        (torch.ones(4, 2), [0, 1, 7, 0]),  # A mean and a variance, for a count.
        (torch.ones(4, 2), [-1, 1, 1, -1]),
        (torch.full((4, 2), math.nan), [0, 0, 0, 0]),
    ],
)
def test_an_accuracy_that_does_not_fit_the_outputs_is_nan(outputs, labels):
    data = TensorDataset(outputs, torch.tensor(labels))
    evaluation = evaluate(
        nn.Identity(), data, loss_fn=lambda y, t: mse_loss(y[:, 0], t.float(), reduction="none")
    )
    assert math.isnan(evaluation.accuracy) and evaluation.count == 4


def test_fp16_does_not_overflow_on_long_samples():
    def summed(model, batch):
        return 5000 * cross_entropy(model(batch[0]), batch[1], reduction="sum"), 5000 * len(
            batch[1]
        )

    (model, data, _), (other, _, _) = tiny(), tiny()
    ours = with_fit(model, data, 8, precision="fp16", batch_loss=summed)
    torch.testing.assert_close(ours, with_fit(other, data, 8, precision="fp16"), atol=5e-3, rtol=0)


@pytest.mark.slow
def test_a_hugging_face_model_has_its_own_loss_on_any_number_of_ranks():
    def run(by_hand):
        from transformers import BatchEncoding, LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=9, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
        model = LlamaForCausalLM(config)

        def collate(texts):
            tokens, labels = padded(texts)
            parts = {"input_ids": tokens, "attention_mask": labels != -100, "labels": labels}
            return BatchEncoding(parts)  # What a tokenizer and Hugging Face's collators give.

        def batch_loss(model, batch):
            count = (batch["labels"][:, 1:] != -100).sum()
            return model(**batch).loss * count, count

        def own_loss(model, indices):
            return model(**collate([TEXTS[index] for index in indices])).loss

        options = {"collate_fn": collate, "batch_loss": batch_loss}
        expected = by_hand and plain_loop(copy.deepcopy(model), own_loss, 17, 8)
        trained = with_fit(model, TEXTS, 8, accumulation_steps=2, **options)
        evaluation = evaluate(model, TEXTS, batch_size=3, **options)
        assert evaluation.loss == pytest.approx(own_loss(model, range(17)).item(), abs=1e-5)
        assert evaluation.count == sum(len(text) - 1 for text in TEXTS)
        return trained, expected

    ((alone, expected),) = on_ranks(partial(run, by_hand=True), 1)
    torch.testing.assert_close(alone, expected, atol=1e-5, rtol=0)
    for trained, _ in on_ranks(partial(run, by_hand=False), 3):
        torch.testing.assert_close(trained, alone, atol=1e-5, rtol=0)


def test_a_stream_of_dicts_with_a_random_collate_fn():
    write_shards([(torch.zeros(1, 1, 1), number) for number in range(17)], "shards", 6)

    def collate(samples):
        tokens, labels = padded([sample["text"] for sample in samples])
        return {"tokens": tokens * (torch.rand(tokens.shape) > 0.2), "labels": labels}

    def run(workers):
        options = {"global_batch_size": 6, "num_workers": workers, "shuffle_buffer": 4}
        stream = stream_shards("shards", decode=lambda s: {"text": TEXTS[int(s["cls"])]}, **options)
        options = {"collate_fn": collate, "batch_loss": sum_and_count}
        model = small_language_model()
        return with_fit(model, stream, 6, **options), evaluate(model, stream, **options).count

    (once, count), _ = on_ranks(partial(run, 0), 2)
    assert count == sum(len(text) - 1 for text in TEXTS)
    torch.testing.assert_close(on_ranks(partial(run, 1), 2)[0][0], once, atol=0, rtol=0)


def test_every_tensor_of_a_batch_reaches_the_device():
    @dataclass(frozen=True)
    class Boxes:
        corners: torch.Tensor
        name: str

    one = torch.ones(1)
    packed = nn.utils.rnn.pack_sequence([one])
    batch = {"list": [one, (one, "text")], "boxes": Boxes(one, "cat"), "packed": packed}
    moved = to_device(batch, torch.device("meta"))
    tensors = moved["list"][0], moved["list"][1][0], moved["boxes"].corners, moved["packed"].data
    assert all(tensor.is_meta for tensor in tensors) and batch["boxes"].corners.is_cpu
    assert moved["packed"].batch_sizes.is_cpu and moved["list"][1][1] == "text"


@pytest.mark.parametrize(
    "options, message",
    [
        ({"batch_loss": lambda model, batch: model(batch[0]).sum()}, r"\(loss_sum, count\)"),
        ({"batch_loss": lambda model, batch: (model(batch[0]), 8)}, r"\(loss_sum, count\)"),
        ({"batch_loss": lambda model, batch: (model(batch[0]).sum(), None)}, "loss_sum, count"),
        ({"batch_loss": lambda model, batch: (model(batch[0]).sum().detach(), 8)}, "detach"),
        ({"batch_loss": sum_and_count, "loss_fn": next_token_losses}, "only one"),
        ({"collate_fn": lambda samples: {"x": samples}}, "pass batch_loss"),
    ],
)
def test_a_loss_of_the_wrong_form_is_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        fit(*tiny(), epochs=1, global_batch_size=8, **options)
