"""Chooses the rows that trials run on."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leakcb.chunking import columns
from leakcb.chunking.batch import Batch

# Searching more than this for unusual rows would take a noticeable part of the call's time.
_SEARCHED_INPUTS = 6
_SEARCHED_ELEMENTS = 1 << 19
_SEARCHED_IDS = 1 << 16
_MAX_SAMPLES = 3


@dataclasses.dataclass(frozen=True)
class RowSample:
    """Rows that are computed at once, and again in two parts."""

    first: list[int]
    second: list[int]

    @property
    def rows(self) -> list[int]:
        return self.first + self.second

    def shifted(self, batch_rows: int, count: int) -> list[RowSample]:
        """Up to `count` samples of the same shape, from all over the batch."""
        size = len(self.first)
        end = batch_rows - batch_rows % size
        shifts = {size * (index * end // size // (count + 1)) for index in range(1, count + 1)} - {0}
        return [RowSample(_moved(self.first, by, end), _moved(self.second, by, end)) for by in sorted(shifts)]

    def replaced(self, batch_rows: int) -> list[list[int]]:
        """The rows with another second part, and with another first part."""

        def others(part: list[int], fallback: list[int]) -> list[int]:
            moved = sorted(_moved(part, len(self.rows), batch_rows))
            return moved if set(moved) != set(part) else (fallback * len(part))[: len(part)]

        return [self.first + others(self.second, self.first), others(self.first, self.second) + self.second]


def _moved(rows: list[int], by: int, end: int) -> list[int]:
    return [(row + by) % end for row in rows]


def samples(batch: Batch, size: int, group_size: int, ordinary_rows: int) -> list[RowSample]:
    """Samples of about `size` rows, in aligned groups. Together they hold the unusual rows, and some ordinary ones."""
    groups = batch.rows // group_size
    count = max(2, min(size // group_size, groups))
    unusual = [row // group_size for row in _unusual_rows(batch)]
    unusual = [group for group in dict.fromkeys(unusual) if 0 < group < groups]
    # Neighbours are often alike, or all padding, so each sample is filled up from all over the batch.
    filling = [1 + group for group in _evenly_spread(count - 1, groups - 1)]
    choices = []
    for start in range(0, max(1, len(unusual)), count - 1)[:_MAX_SAMPLES]:
        candidates = [0, *unusual[start : start + count - 1], *filling]
        choices.append(list(dict.fromkeys(candidates))[:count])
    if 2 * count * group_size <= ordinary_rows:
        ordinary = _evenly_spread(ordinary_rows, groups)
        choices += [ordinary[start : start + count] for start in range(0, len(ordinary) - 1, count)]
    found = []
    for chosen in choices:
        rows = [group * group_size + offset for group in sorted(chosen) for offset in range(group_size)]
        # The parts are unequal, or a pattern that repeats could look the same in both splits.
        cut = group_size * max(1, (len(chosen) - 1) // 2)
        found.append(RowSample(rows[:cut], rows[cut:]))
    if group_size == 1:
        for ids in _id_columns(batch):
            if not any(set(ids[each.first].tolist()) & set(ids[each.second].tolist()) for each in found):
                found += _around_one_id(ids, found[0])
    return found


def _evenly_spread(count: int, end: int) -> list[int]:
    return sorted({(2 * index + 1) * end // (2 * count) for index in range(count)})


def _searched(batch: Batch) -> list[Tensor]:
    return [each for each in batch.tensors[:_SEARCHED_INPUTS] if type(each) is Tensor and not each.is_meta]


def _id_columns(batch: Batch) -> list[Tensor]:
    """Inputs with one whole number a row, by which a function may group the rows."""
    whole_numbers = [each for each in _searched(batch) if each.dtype in (torch.int32, torch.int64)]
    return [each.flatten() for each in whole_numbers if each.numel() == batch.rows]


def _around_one_id(ids: Tensor, like: RowSample) -> list[RowSample]:
    """A sample of that shape whose parts meet at two rows with the same id, if there are such rows."""
    before = len(like.first) - 1
    after = len(like.second) - 1
    values, rows = ids[before : len(ids) - after][:_SEARCHED_IDS].sort(stable=True)
    repeats = (values[1:] == values[:-1]).nonzero()
    if not len(repeats):
        return []
    place = int(repeats[0])
    one, other = (rows[place : place + 2] + before).tolist()
    return [RowSample(list(range(one - before, one + 1)), list(range(other, other + after + 1)))]


def _unusual_rows(batch: Batch) -> list[int]:
    """The rows with each input's least and greatest value, which is where padding, outliers and NaN are."""
    rows = []
    for column in [*batch.columns.values(), *batch.whole_columns().values()][:_SEARCHED_INPUTS]:
        rows += _unusual_entries(column)
    # Labels and masks come before features.
    for tensor in sorted(_searched(batch), key=Tensor.is_floating_point):
        if tensor.is_complex() or tensor.is_quantized or not 0 < tensor.numel() <= _SEARCHED_ELEMENTS:
            continue
        table = tensor.detach().movedim(batch.dim, 0).reshape(batch.rows, -1).float()
        rows += [table.amin(1).argmin(), table.amax(1).argmax()]
        # In labels and masks, a row's sum tells how much of it is padding.
        if not tensor.is_floating_point() or table.count_nonzero() < table.numel():
            sums = table.sum(1)
            rows += [sums.argmin(), sums.argmax()]
    return list(map(int, rows))


def _unusual_entries(column: Any) -> list[Any]:
    head = column[:_SEARCHED_ELEMENTS]
    if isinstance(column, np.ndarray) and columns.has_numbers(column):
        sizes = head.reshape(len(head), -1).sum(1) if head.size <= _SEARCHED_ELEMENTS else [0]
    else:
        sizes = list(map(_size, head))
    other_text = next((row for row, entry in enumerate(head) if type(entry) is str and entry != head[0]), 0)
    return [np.argmin(sizes), np.argmax(sizes), other_text]


def _size(entry: Any) -> float:
    if isinstance(entry, int | float | np.integer | np.floating):
        return float(entry)
    return len(entry) if isinstance(entry, str | bytes | list | tuple) else 0
