"""Growth of the C heap that no Python object holds: a native leak, or a back end's cache of kernels by shape."""

from __future__ import annotations

import math
import os
import re

import torch

from leakcb.code import source
from leakcb.code.line_finder import HEAP
from leakcb.heap.objects import is_a
from leakcb.leaks.inspection import Inspection
from leakcb.model.findings import Location
from leakcb.model.sizes import KIB

_CUDNN_PLANS, _CUDNN_PLAN_BYTES = 10_000, 200 * KIB
# Each thread has a cache of its own, and backward runs on another thread than forward.
_CUDNN_CACHES = 2
_CONVOLUTIONS = tuple(getattr(torch.nn, f"Conv{kind}{rank}d") for kind in ("", "Transpose") for rank in (1, 2, 3))
# torch's convolution functions are built in, so a trace does not see them being called.
_CONVOLVES = re.compile(r"\bconv(_transpose)?[123]d\(")
_SHAPED_OPS = re.compile(r"conv|lstm|gru|rnn", re.IGNORECASE)
_FOREIGN = re.compile(r"alloc|_new\b|create|open|load|decode|lib\w*\.|ffi\.|ctypes\.", re.IGNORECASE)
# The share of the heap's growth that one line must have to be named, and that kernels must have to be blamed.
_LINE_SHARE, _KERNEL_SHARE = 0.4, 0.6
# Kernels for new shapes differ in size; a plain leak repeats one size.
_DISTINCT_SHARE = 0.7


def hint(inspection: Inspection) -> tuple[Location | None, bool]:
    """The line whose net allocation is most like the growth, and whether it feeds a CPU kernel ever new shapes."""
    watch = inspection.lines.heap
    leaked = sum(watch.net[HEAP].values()) if watch else 0
    if not watch or leaked <= 0:
        return None, False
    lines = {line: net / leaked for line, net in watch.inner_net(HEAP).items() if net > _LINE_SHARE * leaked}
    for line in sorted(lines, key=lines.__getitem__, reverse=True):
        where = source.location(*line, hint=True)
        sizes = [size // 64 for size in watch.changes[HEAP][line] if size > 0]
        runs_kernel = _SHAPED_OPS.search(" ".join([where.source, *watch.library_files.get(line, ())]))
        if runs_kernel and len(set(sizes)) > _DISTINCT_SHARE * len(sizes) > 3:
            return where, True

    def unlikeliness(line: tuple[str, int]) -> float:
        text = source.location(*line).source
        return abs(lines[line] - 1) + (0 if _FOREIGN.search(text) else 0.5) + bool(re.search(r"\b(torch|np|F)\.", text))

    return (source.location(*min(lines, key=unlikeliness), hint=True) if lines else None), False


def cudnn_capacity() -> float:
    """The host bytes at which cuDNN's cache of convolution plans is full. torch takes a limit of 0 for none."""
    setting = os.environ.get("TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT", "").strip()
    plans = int(setting) if setting.lstrip("-").isdigit() else _CUDNN_PLANS
    return max(0, plans) * _CUDNN_PLAN_BYTES * _CUDNN_CACHES if plans else math.inf


def cudnn_plans(inspection: Inspection) -> tuple[Location | None, bool]:
    """The line that adds most, and whether the growth looks like plans for convolutions of ever new shapes."""
    curves, watch = inspection.curves, inspection.lines.heap
    if not any(memory.kind == "cuda" for memory in curves.memories()) or curves.shapes_vary() is False:
        return None, False
    net = {line: size for line, size in watch.net[HEAP].items() if size > 0} if watch else {}
    if not watch or not net:  # no line could be watched, so having convolutions must do
        return None, any(is_a(node.example, _CONVOLUTIONS) for _, node in inspection.walk.top.descendants())
    forward = [
        line
        for line in net
        if "convolution" in watch.kernels.get(line, ()) or _CONVOLVES.search(source.location(*line).source)
    ]
    in_kernels = sum(size for line, size in net.items() if line in forward or line in watch.kernels)
    if not forward or in_kernels < _KERNEL_SHARE * sum(watch.net[HEAP].values()):
        return None, False
    line = max(forward, key=net.__getitem__)
    return source.location(*line, hint=True) if line[1] else None, True
