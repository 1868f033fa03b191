import functools
import gzip
import http.server
import io
import json
import os
import pickle
import tarfile
import threading
from pathlib import Path

import pytest
import torch
import webdataset
from PIL import Image
from torch import nn
from torch.utils.data import Subset

from ddp_tutorial import (
    RankError,
    UsageError,
    evaluate,
    fit,
    launch,
    load_images,
    make_model,
    process_group,
    stream_shards,
    write_shards,
)
from ddp_tutorial.data.shards import fetching
from support import ROOT

MNIST = ROOT.parent / "shared/data/mnist"


def encoded_image(kind="png", size=(4, 4)):
    file = io.BytesIO()
    Image.new("RGB", size, (255, 0, 0)).save(file, kind.replace("jpg", "jpeg"))
    return file.getvalue()


def foreign_shards(*counts, folder="shards", kind="png", **extra):
    """Written by webdataset itself, with no index. A sample's label is its number."""
    Path(folder).mkdir(exist_ok=True)
    numbers = iter(range(sum(counts)))
    for shard, count in enumerate(counts):
        with open(f"{folder}/s-{shard}.tar", "wb") as file, webdataset.TarWriter(file) as tar:
            for _, number in zip(range(count), numbers):
                tar.write(
                    {"__key__": f"a/{number}", kind: encoded_image(kind), "cls": number, **extra}
                )
    return folder


def labels(shards, **options):
    stream = stream_shards(shards, **{"global_batch_size": 4, **options})
    return sorted(label for _, batch in stream for label in batch.tolist())


@pytest.fixture
def web(tmp_path):
    """Serves the test's folder. `faults` maps a path to what happens on its next request."""
    faults = {}

    class Handler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, target):
            faults.pop(self.path, lambda data, out: out.write(data))(source.read(), target)

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", faults
        server.shutdown()


@pytest.mark.parametrize(
    "counts, ranks, workers, batch",
    [((7,), 3, 2, 6), ((7,), 3, 2, 3), ((50, 3, 1), 3, 2, 9), ((5, 0, 9), 2, 0, 5)],
)
def test_edge_cases_on_real_ranks(counts, ranks, workers, batch):
    foreign_shards(*counts)

    def read():
        with process_group(device="cpu"):
            stream = stream_shards("shards", global_batch_size=batch, num_workers=workers)
            epochs = []
            for epoch in (0, 1, 0):
                stream.set_epoch(epoch)
                epochs.append([keys.tolist() for _, keys in stream])
                assert len(epochs[-1]) == len(stream)
            return epochs

    first, second, again = zip(*launch(read, nprocs=ranks))
    assert first == again != second
    for epoch in (first, second):
        assert len(set(map(len, epoch))) == 1
        assert sorted(sum(sum(epoch, []), [])) == list(range(sum(counts)))


def test_resampling_has_a_fixed_length_and_differs_between_ranks_and_epochs():
    foreign_shards(*[3] * 20)

    def read(epoch):
        with process_group(device="cpu"):
            stream = stream_shards("shards", global_batch_size=5, num_workers=2, resample_steps=33)
            stream.set_epoch(epoch)
            return [keys.tolist() for _, keys in stream]

    zero, one = launch(read, 0)
    assert list(map(len, zero)) == [3] * 33 and list(map(len, one)) == [2] * 33
    assert [zero, one] == launch(read, 0) != launch(read, 1)


def test_what_is_written_comes_back_and_webdataset_reads_it(cli):
    data = load_images(split="test")
    assert (
        cli("shard", "sample", "mes #données?", "--split", "test", "--samples-per-shard", 300)[0]
        == 0
    )
    seen = {}
    for path in Path("mes #données?").glob("*.tar"):
        path = path.replace(path.name)
        for sample in webdataset.WebDataset([path.name], shardshuffle=False).decode("torchl"):
            seen[int(sample["__key__"])] = sample["png"], sample["cls"]
        path.replace("mes #données?" / path)
    assert sorted(seen) == list(range(1000))
    assert all(torch.allclose(seen[n][0], data[n][0]) and seen[n][1] == data[n][1] for n in seen)
    model = make_model()
    streamed = evaluate(model, stream_shards("mes #données?", global_batch_size=64))
    assert streamed.count == 1000 and streamed.loss == pytest.approx(evaluate(model, data).loss)
    assert "holds shards already" in cli("shard", "sample", "mes #données?")[2]


def test_a_failed_write_leaves_nothing_that_could_pass_for_the_data():
    with pytest.raises(UsageError, match="sample 2 .*not all from 0 to 1"):
        write_shards([(torch.full((1, 2, 2), n / 1.5), 0) for n in range(3)], "s", 1, shuffle=False)
    assert os.listdir("s") == []


def test_every_way_to_name_shards(web, cli):
    url, _ = web
    foreign_shards(3, 4, 5, kind="jpg")
    everything = list(range(12))
    assert labels("shards") == labels("shards/s-{0..2}.tar") == everything
    assert labels([Path("shards/s-0.tar"), "shards/s-{1,2}.tar"]) == everything
    with pytest.raises(UsageError, match="no index at"):
        labels(f"{url}/shards/s-{{0..2}}.tar")
    assert cli("index", f"{url}/shards/s-{{0..2}}.tar", "-o", "mine.json")[0] == 0
    assert labels(f"{url}/shards/s-{{0..2}}.tar?token=1", index="mine.json") == everything
    assert cli("index", "shards/s-0.tar")[0] == cli("index", "shards/s-{1..2}.tar")[0] == 0
    assert labels(f"{url}/shards/") == labels(f"{url}/shards/s-{{0..2}}.tar") == everything
    Path("packed.tar.gz").write_bytes(gzip.compress(Path("shards/s-0.tar").read_bytes()))
    assert labels("packed.tar.gz") == [0, 1, 2]


def test_a_hook_reads_other_keys_and_nothing_is_unpickled():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("unpickled",)

    foreign_shards(4, pkl=pickle.dumps(Trap()), txt="7")
    assert labels("shards", decode=lambda sample: (0, int(sample["txt"]))) == [7] * 4
    images, _ = next(iter(stream_shards("shards", global_batch_size=4, shape=(3, 8, 8))))
    assert images.shape == (4, 3, 8, 8) and images[0, :, 0, 0].tolist() == [1, 0, 0]
    with pytest.raises(UsageError, match="pipe:.* is missing"):
        labels("pipe:mkdir unpickled")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("past_a_member", [0, 100, 520])
def test_a_truncated_shard_is_named(cli, web, indexed, past_a_member):
    foreign_shards(4, 4)
    if indexed:
        cli("index", "shards")
    with tarfile.open("shards/s-1.tar") as tar:
        os.truncate("shards/s-1.tar", tar.getmembers()[4].offset + past_a_member)
    with pytest.raises(UsageError, match="s-1.tar.*damaged"):
        labels("shards")
    with pytest.raises(UsageError, match="s-1.tar.*damaged"):
        labels(f"{web[0]}/shards/s-1.tar", resample_steps=3)


@pytest.mark.parametrize("old, new, message", [(1, 2, "more than 1"), (2, 1, "fewer than 2")])
def test_a_stale_index_is_named_even_at_the_same_size(cli, old, new, message):
    foreign_shards(2, old)
    cli("index", "shards")
    foreign_shards(2, new)
    with pytest.raises(UsageError, match=f"stale: shards/s-1.tar has {message}"):
        labels("shards", num_workers=2)


def test_missing_extra_and_unsafe_entries(cli):
    foreign_shards(2, 2)
    cli("index", "shards")
    os.rename("shards/s-1.tar", "shards/s-2.tar")
    with pytest.raises(UsageError, match="s-1.tar is missing"):
        labels("shards")
    with pytest.raises(UsageError, match="stale: it lacks s-2.tar"):
        labels("shards/s-2.tar")
    cli("index", "shards")
    assert labels("shards") == [0, 1, 2, 3]
    for index, message in (
        ({"format": 1, "shards": [{"name": "../x.tar", "samples": 1, "bytes": 1}]}, "bad entry"),
        ({"format": 2}, "newer format 2"),
        ([], "Cannot read the index"),
    ):
        Path("shards/index.json").write_text(json.dumps(index))
        with pytest.raises(UsageError, match=message):
            labels("shards")


def test_a_dropped_or_stalled_transfer_is_resumed(cli, web, monkeypatch):
    url, faults = web
    foreign_shards(30, 30)
    cli("index", "shards")
    monkeypatch.setattr(fetching, "STALL_SECONDS", 1)
    faults["/shards/s-0.tar"] = lambda data, out: out.write(data[:30_000])
    faults["/shards/s-1.tar"] = lambda data, out: threading.Event().wait(3)
    assert labels(f"{url}/shards/") == list(range(60)) and not faults


def test_an_unreachable_shard_fails_the_job_by_name(cli, web):
    foreign_shards(20, 20, 20, 20)
    cli("index", "shards")
    os.remove("shards/s-2.tar")

    def run(url):
        with process_group(device="cpu"):
            model = nn.Sequential(nn.Flatten(), nn.Linear(48, 80))
            stream = stream_shards(f"{url}/shards/", global_batch_size=4, num_workers=2)
            fit(model, stream, torch.optim.SGD(model.parameters()), epochs=1, global_batch_size=4)

    with pytest.raises(RankError) as caught:
        launch(run, web[0], timeout=60)
    assert "s-2.tar (HTTP Error 404" in caught.value.summary and "\n" not in caught.value.summary


@pytest.mark.skipif(not MNIST.is_dir(), reason=f"needs MNIST's test files in {MNIST}")
@pytest.mark.slow
def test_streamed_mnist_is_learned_within_500_steps():
    digits = load_images(MNIST, "test")
    write_shards(Subset(digits, range(8000)), "shards", 500)

    def run():
        with process_group(device="cpu"):
            torch.manual_seed(0)
            hidden = [
                (nn.Linear(n, 1024), nn.BatchNorm1d(1024), nn.GELU()) for n in (784, 1024, 1024)
            ]
            model = nn.Sequential(nn.Flatten(), *sum(hidden, ()), nn.Linear(1024, 10))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
            stream = stream_shards("shards", global_batch_size=40)
            log = fit(model, stream, optimizer, epochs=2, global_batch_size=40)
            return len(log), evaluate(model, Subset(digits, range(8000, 10_000))).accuracy

    steps, accuracy = launch(run)[0]
    print(f"{accuracy} after {steps} steps")
    assert steps <= 500 and accuracy >= 0.91
