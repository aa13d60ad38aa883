import gc
import sys

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    Subset,
    TensorDataset,
)

from leakcb import chunked_apply

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = torch.arange(150.0).view(50, 3)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(X)


class Boastful(Stream):
    def __len__(self):
        return 70


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(X, batch_size=8),
        DataLoader(X, batch_size=64),
        DataLoader(X, batch_size=10, drop_last=True),
        DataLoader(X, batch_sampler=[[4, 2], [9], [0, 1, 3]]),
        DataLoader(X.split(7), batch_size=None),
        DataLoader(Stream(), batch_size=3),
        DataLoader(Boastful(), batch_size=8),
        DataLoader(X, batch_size=4, collate_fn=lambda rows: torch.stack(rows)[[row[0] % 9 < 6 for row in rows], :]),
        DataLoader(X, batch_size=4, collate_fn=lambda rows: torch.stack(rows * (1 + int(rows[0][0] > 50)))),
    ],
)
@pytest.mark.parametrize("options", [{}, {"chunk_size": 3}, {"max_memory": "1MiB"}])
def test_the_batches_are_gathered_in_order(loader, options):
    whole = torch.cat(list(loader))
    result = chunked_apply(lambda batch: {"y": batch * 2, "sum": (batch.sum(1), None)}, loader, **options)
    assert_close(result, {"y": whole * 2, "sum": (whole.sum(1), None)})


def test_what_the_function_is_given():
    model, pairs = nn.Sequential(nn.Dropout(), nn.Identity()), DataLoader(TensorDataset(X, -X), batch_size=8)
    assert_close(chunked_apply(lambda batch: batch[1], pairs), -X)
    assert_close(chunked_apply(lambda x, y: x - y, pairs), 2 * X)
    assert_close(chunked_apply(model, DataLoader(TensorDataset(X), batch_size=8)), X)
    assert_close(chunked_apply(lambda batch: batch["x"], DataLoader([{"x": row} for row in X], batch_size=8)), X)
    with pytest.raises(TypeError) as caught:
        chunked_apply(nn.Linear(3, 1), pairs)
    assert "lambda batch: model(batch[0])" in caught.value.__notes__[-1]


def test_lists_are_split_with_their_batch():
    texts, expected = ["a" * index for index in range(50)], torch.arange(50)

    def lengths(texts):
        return torch.tensor([len(text) for text in texts])

    named = DataLoader([(row, {"name": text}) for row, text in zip(X, texts, strict=True)], batch_size=8)
    assert_close(chunked_apply(lambda _, meta: lengths(meta["name"]), named, chunk_size=3), expected)
    assert_close(chunked_apply(lengths, DataLoader(texts, batch_size=8), chunk_size=3), expected)


def test_only_a_batch_that_does_not_fit_is_split(caplog):
    sizes = []

    def fn(batch):
        sizes.append(len(batch))
        return torch.empty(1 << 58) if batch[0, 0] > 0 and len(batch) > 10 else -batch

    assert_close(chunked_apply(fn, DataLoader(X, batch_size=20), verify=False), -X)
    assert sizes == [20, 20, 10, 10, 10] and "out of memory" in caplog.text


def test_max_memory_follows_batches_that_are_padded_longer():
    sizes = []

    def fn(batch):
        sizes.append(batch.numel() << 10)
        return batch[..., None].repeat(1, 1, 256).sum((1, 2))

    rows = [torch.ones(length) for length in [4] * 128 + [200] * 64]
    loader = DataLoader(rows, batch_size=64, collate_fn=lambda rows: pad_sequence(rows, batch_first=True))
    assert chunked_apply(fn, loader, max_memory="2MiB").tolist() == [256 * len(row) for row in rows]
    assert max(sizes) < 2 << 20
    with pytest.raises(ValueError, match="pad every chunk's output to one shape"):
        chunked_apply(torch.neg, loader)


def test_out_may_be_a_file_and_must_have_the_right_length(tmp_path, capsys):
    out = torch.from_numpy(np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float16, (50, 3)))
    assert chunked_apply(torch.neg, DataLoader(X, batch_size=8), out=out, progress=True) is out
    assert_close(torch.from_numpy(np.load(tmp_path / "out.npy")), -X.half())
    assert "50/50" in capsys.readouterr().err
    for rows in (49, 51):
        with pytest.raises(ValueError, match=f"out has {rows} rows"):
            chunked_apply(torch.neg, DataLoader(Stream(), batch_size=8), out=torch.empty(rows, 3))


def test_out_may_be_the_data_set_only_when_that_is_read_in_order():
    x = X.clone()
    assert_close(chunked_apply(lambda batch: -batch[0], DataLoader(TensorDataset(x), batch_size=8), out=x), -X)
    with pytest.raises(ValueError, match="overlaps the data set"):
        chunked_apply(torch.neg, DataLoader(Subset(x, range(49, -1, -1)), batch_size=8), out=x)


class Shuffler(Sampler):
    def __iter__(self):
        return iter(np.random.permutation(len(X)).tolist())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": True}, "shuffle=False"),
        ({"sampler": Shuffler()}, "shuffle=False"),
        ({"sampler": DistributedSampler(X, 1, 0)}, "shuffle=False"),
        ({"batch_size": None, "sampler": BatchSampler(RandomSampler(X), 8, False)}, "shuffle=False"),
        ({"drop_last": True}, "drop_last=False"),
        ({"dataset": Stream(), "drop_last": True}, "drop_last=False"),
    ],
)
def test_a_loader_that_mixes_or_drops_rows_is_refused(options, message):
    loader = DataLoader(**{"dataset": X, "batch_size": 8, **options})
    with pytest.raises(ValueError, match=message):
        chunked_apply(torch.neg, loader)
    assert len(chunked_apply(torch.neg, loader, verify=False)) == sum(map(len, loader))


def test_a_batch_of_one_row_may_be_treated_as_a_whole():
    assert_close(chunked_apply(lambda row: row / row.max(), DataLoader(X)), X / X.amax(1, keepdim=True))


def test_an_empty_loader_and_rows_that_depend_on_each_other_are_refused():
    with pytest.raises(ValueError, match="no batch"):
        chunked_apply(torch.neg, DataLoader(X[:0], batch_size=64))
    with pytest.raises(ValueError, match="depends on the split"):
        chunked_apply(lambda batch: batch - batch.mean(0), DataLoader(X, batch_size=8))


@pytest.mark.skipif(sys.platform != "linux", reason="counts file descriptors")
@pytest.mark.parametrize("dataset", [X, Stream()])
def test_no_workers_file_descriptors_are_kept(dataset):
    counts, process = [], psutil.Process()
    gc.disable()  # A cycle must not keep a batch until the collector comes by.
    try:
        loader = DataLoader(dataset, batch_size=1, num_workers=1)
        result = chunked_apply(lambda batch: counts.append(process.num_fds()) or batch, loader)
    finally:
        gc.enable()
    assert_close(result, X)
    assert max(counts) - counts[0] < 5 and not result.is_shared()
