"""Refuses a loader that would lose rows, or give them in an order that nobody can recover."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data

from leakcb.chunking.checks.references import References
from leakcb.chunking.checks.refusal import Refusal
from leakcb.chunking.checks.state import RandomState
from leakcb.support import signals

_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_UNDERSTOOD = (data.SequentialSampler, data.BatchSampler, data.DistributedSampler, list, tuple, range)
_MAX_WRAPPERS = 8
_COMPARED_ENTRIES = 1000


def check_order(loader: data.DataLoader[Any]) -> None:
    is_stream = isinstance(loader.dataset, data.IterableDataset)
    samplers = [] if is_stream else _samplers(loader)
    arrives_unordered = loader.num_workers > 1 and not getattr(loader, "in_order", True)
    if arrives_unordered or any(_shuffles(sampler, loader.dataset) for sampler in samplers):
        raise Refusal(
            "the loader shuffles, so the output's rows would not be in the data set's order. Make it with "
            "shuffle=False and no random sampler, or pass verify=False to accept the loader's order."
        )
    if (is_stream and _stream_drops(loader)) or any(_drops(sampler, loader.dataset) for sampler in samplers):
        raise Refusal(
            "the loader has drop_last=True, so the output would lack the last rows. Make it with drop_last=False, "
            "or pass verify=False to accept that."
        )


def _samplers(loader: data.DataLoader[Any]) -> list[Any]:
    """The sampler that is iterated, and those that it wraps."""
    found: list[Any] = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while len(found) < _MAX_WRAPPERS:
        inner = getattr(found[-1], "batch_sampler", None)
        if inner is None:
            inner = getattr(found[-1], "sampler", None)
        if inner is None:
            break
        found.append(inner)
    return found


def _shuffles(sampler: Any, dataset: Any) -> bool:
    if isinstance(sampler, _RANDOM) or getattr(sampler, "shuffle", None) is True:
        return True
    if type(sampler) in _UNDERSTOOD or isinstance(sampler, Tensor | np.ndarray):
        return False
    # Any other sampler shuffles if two epochs differ.
    epochs = _trial_epochs(sampler, dataset, 2, _COMPARED_ENTRIES)
    return epochs is not None and epochs[0] != epochs[1]


def _drops(sampler: Any, dataset: Any) -> bool:
    if getattr(sampler, "drop_last", None) is not True:
        return False
    if type(sampler) is data.BatchSampler:
        return not isinstance(sampler.sampler, Sized) or len(sampler.sampler) % sampler.batch_size != 0
    if isinstance(sampler, data.DistributedSampler):
        return sampler.total_size < len(dataset)
    if hasattr(sampler, "batch_sampler"):
        return False  # It only passes on the setting of the sampler inside.
    epochs = _trial_epochs(sampler, dataset, 1, None)
    return epochs is None or sum(np.size(entry) for entry in epochs[0]) < len(dataset)


def _stream_drops(loader: data.DataLoader[Any]) -> bool:
    size = loader.batch_size or 1
    if not loader.drop_last or size == 1:
        return False
    # Each worker drops its own last batch.
    is_counted = isinstance(loader.dataset, Sized) and loader.num_workers < 2
    return not is_counted or len(loader.dataset) % size != 0  # type: ignore[arg-type]


def _trial_epochs(sampler: Any, dataset: Any, epochs: int, most: int | None) -> list[list[Any]] | None:
    """What a copy of the sampler gives in some epochs. None if it cannot be copied."""
    if isinstance(sampler, Iterator):
        return None
    state = RandomState(References(sampler).generators)
    try:
        with signals.suppress(Exception):
            copied = copy.deepcopy(sampler, {id(dataset): dataset})
            return [[np.asarray(each).tolist() for each in itertools.islice(copied, most)] for _ in range(epochs)]
        return None
    finally:
        state.restore()
