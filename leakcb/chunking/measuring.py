"""Records what a block of torch code allocates and frees, leaving the process's peak statistics alone."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from leakcb.chunking.nesting import Nest, is_dense
from leakcb.support import cuda_private, torch_private

Changes = list[tuple[torch.device, int]]
Peaks = dict[torch.device, int]


@contextlib.contextmanager
def measuring_peaks(devices: set[torch.device], keeps_all: bool = False) -> Iterator[Peaks]:
    """Yield a dict that, after the block, has the most bytes that it held. With `keeps_all`, frees do not count."""
    peaks: Peaks = collections.Counter()
    with _recording(devices) as changes:
        yield peaks
    live: Peaks = collections.Counter()
    for device, change in changes:
        if change > 0 or not keeps_all:
            # Freeing something that was allocated before the block must not make the block look smaller.
            live[device] = max(0, live[device] + change)
            peaks[device] = max(peaks[device], live[device])


@contextlib.contextmanager
def _recording(devices: set[torch.device]) -> Iterator[Changes]:
    """Yield a list that, after the block, holds each allocation (positive bytes) and each free, in order.

    `devices` are those that the block is known to use.
    """
    changes: Changes = []
    # The profiler also sees a kernel's scratch memory, but it knows only two kinds of device and cannot be nested.
    stop = torch_private.start_event_profile() if _is_profiled(devices) else None
    if stop is None:
        with torch_private.observing_operators(lambda given, result: _count(given, result, changes)):
            yield changes
        return
    try:
        yield changes
    finally:
        events = [(on_host, on_gpu) for _, _, on_host, on_gpu in stop() if on_host or on_gpu]
    gpu = next((device for device in devices if device.type == "cuda"), torch.device("cuda"))
    changes.extend((gpu, on_gpu) if on_gpu else (torch.device("cpu"), on_host) for on_host, on_gpu in events)


def _is_profiled(devices: set[torch.device]) -> bool:
    """Whether the profiler hears of every allocation. Of CUDA's allocators, only torch's own cache tells it."""
    kinds = {device.type for device in devices}
    # The function may move its input to a device that is not among those known.
    uses_cuda = "cuda" in kinds or torch.cuda.is_initialized()
    reports = not uses_cuda or (cuda_private.allocator() == "native" and cuda_private.caches())
    return kinds <= {"cpu", "cuda"} and reports and sum(device.type == "cuda" for device in devices) < 2


def _count(given: Any, result: Any, changes: Changes) -> None:
    """Count the storages that one operator made, and guess its scratch: one more result or first operand."""
    operands = _dense_tensors(given)
    known = {id(tensor.untyped_storage()) for tensor in operands}
    for tensor in _dense_tensors(result):
        storage = tensor.untyped_storage()
        if id(storage) not in known:
            known.add(id(storage))
            scratch = max(tensor.nbytes, operands[0].nbytes if operands else 0)
            changes += [(tensor.device, storage.nbytes() + scratch), (tensor.device, -scratch)]
            weakref.finalize(storage, changes.append, (tensor.device, -storage.nbytes())).atexit = False


def _dense_tensors(value: Any) -> list[Tensor]:
    return list(filter(is_dense, Nest(value).tensors.values()))
