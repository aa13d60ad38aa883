"""Growth of the C heap that no Python object holds: a native leak, or a back end's cache of kernels by shape."""

from __future__ import annotations

import math
import os
import re
from dataclasses import replace

import torch

from leakcb.code import source
from leakcb.code.line_finder import HEAP
from leakcb.detection.series import Rise
from leakcb.heap.objects import is_a
from leakcb.leaks import thresholds, wording
from leakcb.leaks.inspection import Inspection
from leakcb.model.advice import Advice
from leakcb.model.evidence import Behaviour, Evidence, ExpectedEnd
from leakcb.model.findings import Location
from leakcb.model.sizes import KIB

_CUDNN_PLANS = 10_000
_CUDNN_PLAN_BYTES = 200 * KIB
# Each thread has a cache of its own, and backward runs on another thread than forward.
_CUDNN_CACHES = 2
_CONVOLUTIONS = tuple(getattr(torch.nn, f"Conv{kind}{rank}d") for kind in ("", "Transpose") for rank in (1, 2, 3))
# torch's convolution functions are built in, so a trace does not see them being called.
_CONVOLVES = re.compile(r"\bconv(_transpose)?[123]d$")
_SHAPED_OPS = re.compile(r"conv|lstm|gru|rnn", re.IGNORECASE)
_CALLS_TORCH_OR_NUMPY = re.compile(r"\b(torch|np|F)\.")
# The share of the heap's growth that one line must have to be named, and that kernels must have to be blamed.
_LINE_SHARE = 0.4
_KERNEL_SHARE = 0.6
# Kernels for new shapes differ in size; a plain leak repeats one size.
_DISTINCT_SHARE = 0.7

_Line = tuple[str, int]


def leaking_line(inspection: Inspection) -> Location | None:
    """The line whose net allocation is most like the growth."""
    shares = _shares_by_line(inspection)

    def unlikeliness(line: _Line) -> float:
        # What torch and NumPy allocate on one line is mostly freed on another.
        is_passing = _calls(inspection, line, _CALLS_TORCH_OR_NUMPY)
        return abs(shares[line] - 1) + is_passing

    return source.location(*min(shares, key=unlikeliness), hint=True) if shares else None


def kernel_cache(inspection: Inspection, evidence: Evidence, rise: Rise) -> Evidence | None:
    """The evidence, completed, if the growth is a cache with an entry for each input shape."""
    is_unabated = rise.steps >= thresholds.UNABATED_STEPS and rise.late_share > thresholds.UNABATED
    behaviour = Behaviour(never_intended=is_unabated and not inspection.awaits_boundary(rise.epochs))
    is_cudnn, where = _cudnn_plans(inspection)
    if is_cudnn:
        room = _cudnn_capacity() - rise.size
        if room <= 0:  # Growth that has passed the cache's limit is something else.
            return None
        if room < math.inf:
            behaviour = Behaviour(expected_end=ExpectedEnd(firm=True, steps=room / rise.rate))
    else:
        where = _line_with_new_shapes(inspection)
        if not where:
            return None
    advice = Advice(wording.PLAN_CACHE if is_cudnn else wording.SHAPE_CACHE)
    return replace(evidence, cause="compile_cache", location=where, advice=advice, behaviour=behaviour)


def _calls(inspection: Inspection, line: _Line, pattern: re.Pattern[str]) -> bool:
    """Whether the line calls a function with such a dotted name."""
    return any(map(pattern.search, inspection.program.search.called_on(line)))


def _shares_by_line(inspection: Inspection) -> dict[_Line, float]:
    """The watched lines that allocate much of the heap's growth, with their share of it."""
    watch = inspection.lines.heap
    leaked = sum(watch.net[HEAP].values()) if watch else 0
    if not watch or leaked <= 0:
        return {}
    return {line: net / leaked for line, net in watch.inner_net(HEAP).items() if net > _LINE_SHARE * leaked}


def _line_with_new_shapes(inspection: Inspection) -> Location | None:
    """A line that runs a CPU kernel, and allocates another amount nearly every time."""
    watch = inspection.lines.heap
    if not watch:
        return None
    shares = _shares_by_line(inspection)
    for line in sorted(shares, key=shares.__getitem__, reverse=True):
        sizes = [size // 64 for size in watch.changes[HEAP][line] if size > 0]
        layers = " ".join(watch.library_files.get(line, ()))
        runs_kernel = _SHAPED_OPS.search(layers) or _calls(inspection, line, _SHAPED_OPS)
        if runs_kernel and len(set(sizes)) > _DISTINCT_SHARE * len(sizes) > 3:
            return source.location(*line, hint=True)
    return None


def _cudnn_capacity() -> float:
    """The host bytes at which cuDNN's cache of convolution plans is full. torch takes a limit of 0 for none."""
    setting = os.environ.get("TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT", "").strip()
    plans = int(setting) if setting.lstrip("-").isdigit() else _CUDNN_PLANS
    return max(0, plans) * _CUDNN_PLAN_BYTES * _CUDNN_CACHES if plans else math.inf


def _cudnn_plans(inspection: Inspection) -> tuple[bool, Location | None]:
    """Whether the growth looks like plans for convolutions of ever new shapes, and the line that adds most."""
    curves, watch = inspection.curves, inspection.lines.heap
    if not any(memory.kind == "cuda" for memory in curves.memories()) or curves.shapes_vary() is False:
        return False, None
    net = {line: size for line, size in watch.net[HEAP].items() if size > 0} if watch else {}
    if not watch or not net:  # No line could be watched, so it is enough that the model has convolutions.
        return any(is_a(node.example, _CONVOLUTIONS) for _, node in inspection.walk.top.descendants()), None
    convolving = [
        line for line in net if "convolution" in watch.kernels.get(line, ()) or _calls(inspection, line, _CONVOLVES)
    ]
    in_kernels = sum(size for line, size in net.items() if line in convolving or line in watch.kernels)
    if not convolving or in_kernels < _KERNEL_SHARE * sum(watch.net[HEAP].values()):
        return False, None
    file, number = max(convolving, key=net.__getitem__)
    return True, source.location(file, number, hint=True) if number else None
