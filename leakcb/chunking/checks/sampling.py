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
_SEARCHED_ELEMENTS, _SEARCHED_INPUTS = 1 << 19, 6
_SEARCHED_IDS, _ID_TYPES = 1 << 16, (torch.int32, torch.int64)
_MAX_SAMPLES = 3


@dataclasses.dataclass(frozen=True)
class Sample:
    """Rows that are computed at once, and again in two parts."""

    first: list[int]
    second: list[int]

    @property
    def rows(self) -> list[int]:
        return self.first + self.second


def samples(batch: Batch, size: int, unit: int, fewest_rows: int) -> list[Sample]:
    """Samples of about `size` rows, in aligned groups of `unit`. Together they hold the unusual rows.

    Samples of ordinary rows are added until `fewest_rows` of those are covered.
    """
    groups = batch.rows // unit
    count = max(2, min(size // unit, groups))
    unusual = [row // unit for row in _unusual_rows(batch)]
    unusual = [group for group in dict.fromkeys(unusual) if 0 < group < groups]
    # Neighbours are often alike, or all padding, so the others are spread over the batch.
    spread = [1 + (2 * index + 1) * (groups - 1) // (2 * count - 2) for index in range(count - 1)]
    starts = range(0, max(1, len(unusual)), count - 1)[:_MAX_SAMPLES]
    choices = [list(dict.fromkeys([0, *unusual[start : start + count - 1], *spread]))[:count] for start in starts]
    if 2 * count * unit <= fewest_rows:
        ordinary = sorted({(2 * index + 1) * groups // (2 * fewest_rows) for index in range(fewest_rows)})
        choices += [ordinary[start : start + count] for start in range(0, len(ordinary) - 1, count)]
    found = []
    for chosen in choices:
        rows = [group * unit + offset for group in sorted(chosen) for offset in range(unit)]
        # The parts are unequal, or a pattern that repeats could look the same in both splits.
        cut = unit * max(1, (len(chosen) - 1) // 2)
        found.append(Sample(rows[:cut], rows[cut:]))
    for ids in _id_columns(batch) if unit == 1 else ():
        if not any(_has_an_id_in_both_parts(ids, each) for each in found):
            found += _around_one_id(ids, found[0])
    return found


def _id_columns(batch: Batch) -> list[Tensor]:
    """Inputs with one whole number a row, by which a function may group the rows."""
    tensors = [each for each in batch.tensors[:_SEARCHED_INPUTS] if type(each) is Tensor and not each.is_meta]
    return [each.flatten() for each in tensors if each.dtype in _ID_TYPES and each.numel() == batch.rows]


def _has_an_id_in_both_parts(ids: Tensor, sample: Sample) -> bool:
    return not set(ids[sample.first].tolist()).isdisjoint(ids[sample.second].tolist())


def _around_one_id(ids: Tensor, like: Sample) -> list[Sample]:
    """A sample of that shape whose parts meet at two rows with the same id, if there are such rows."""
    before, after = len(like.first) - 1, len(like.second) - 1
    values, rows = ids[before : len(ids) - after][:_SEARCHED_IDS].sort(stable=True)
    repeats = (values[1:] == values[:-1]).nonzero()
    if not len(repeats):
        return []
    place = int(repeats[0])
    one, other = (rows[place : place + 2] + before).tolist()
    return [Sample(list(range(one - before, one + 1)), list(range(other, other + after + 1)))]


def shifted(batch: Batch, sample: Sample, count: int) -> list[Sample]:
    """Samples of the same shape, from all over the batch."""
    size = len(sample.first)
    rows = batch.rows - batch.rows % size
    shifts = {size * (index * rows // size // (count + 1)) for index in range(1, count + 1)} - {0}
    return [
        Sample([(row + shift) % rows for row in sample.first], [(row + shift) % rows for row in sample.second])
        for shift in sorted(shifts)
    ]


def replaced(batch: Batch, sample: Sample) -> tuple[list[int], list[int]]:
    """The sample's rows with another second part, and with another first part."""

    def others(rows: list[int], fallback: list[int]) -> list[int]:
        moved = [(row + len(sample.rows)) % batch.rows for row in rows]
        return sorted(moved) if set(moved) != set(rows) else (fallback * len(rows))[: len(rows)]

    return sample.first + others(sample.second, sample.first), others(sample.first, sample.second) + sample.second


def _unusual_rows(batch: Batch) -> list[int]:
    """The rows with each input's least and greatest value, which is where padding, outliers and NaN are."""
    rows = []
    for column in [*batch.columns.values(), *batch.whole_columns().values()][:_SEARCHED_INPUTS]:
        rows += _unusual_entries(column)
    # Labels and masks come before features.
    tensors = sorted(batch.tensors[:_SEARCHED_INPUTS], key=Tensor.is_floating_point)
    for tensor in tensors:
        is_plain = type(tensor) is Tensor and not (tensor.is_complex() or tensor.is_quantized or tensor.is_meta)
        if is_plain and 0 < tensor.numel() <= _SEARCHED_ELEMENTS:
            table = tensor.detach().movedim(batch.dim, 0).reshape(batch.rows, -1).to(torch.float32)
            rows += [int(table.amin(1).argmin()), int(table.amax(1).argmax())]
            if not tensor.is_floating_point() or table.count_nonzero() < table.numel():
                sums = table.sum(1)
                rows += [int(sums.argmin()), int(sums.argmax())]
    return rows


def _unusual_entries(column: Any) -> list[int]:
    head = column[:_SEARCHED_ELEMENTS]
    if isinstance(column, np.ndarray) and columns.has_numbers(column):
        sizes = head.reshape(len(head), -1).sum(1) if head.size <= _SEARCHED_ELEMENTS else [0]
    else:
        sizes = [_size(entry) for entry in head]
    other = next((row for row, entry in enumerate(head) if type(entry) is str and entry != head[0]), 0)
    return [int(np.argmin(sizes)), int(np.argmax(sizes)), other]


def _size(entry: Any) -> float:
    if isinstance(entry, int | float | np.integer | np.floating):
        return float(entry)
    return len(entry) if isinstance(entry, str | bytes | list | tuple) else 0
