"""Caches of compiled kernels on a device, which grow with each new input shape and which no Python object holds."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

import torch

from leakcb.detection.series import Point, Series
from leakcb.diagnosis.advice import advise
from leakcb.diagnosis.suspects import Inspection, Suspect, gauge_change
from leakcb.heap.objects import is_a
from leakcb.model.findings import Location
from leakcb.model.sizes import KIB, MIB, format_bytes
from leakcb.usage import source
from leakcb.usage.line_finder import HEAP
from leakcb.usage.line_watch import LineWatch

_CUDNN_PLANS, _CUDNN_PLAN_BYTES = 10_000, 200 * KIB
# Each thread has a cache of its own, and backward runs on another thread than forward.
_CUDNN_CACHES = 2
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_TRANSPOSED = (torch.nn.ConvTranspose1d, torch.nn.ConvTranspose2d, torch.nn.ConvTranspose3d)
# torch's convolution functions are built in, so a trace does not see them being called.
_CONVOLVES = re.compile(r"\bconv(_transpose)?[123]d\(")
# Less could be the allocator's own cache, which MPS counts with the graphs.
_LEAST_GRAPH_CACHE = 64 * MIB


def cudnn_capacity() -> float:
    """The host bytes at which cuDNN's cache of convolution plans is full. torch takes a limit of 0 for none."""
    setting = os.environ.get("TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT", "").strip()
    plans = int(setting) if setting.lstrip("-").isdigit() else _CUDNN_PLANS
    return max(0, plans) * _CUDNN_PLAN_BYTES * _CUDNN_CACHES if plans else float("inf")


def cudnn_plans(look: Inspection, watch: LineWatch | None) -> tuple[bool, Location | None]:
    """Whether the heap's growth looks like plans for convolutions of ever new shapes, and the line that runs most."""
    if not any(memory.startswith("cuda") for memory in look.curves.memories()) or look.curves.shapes_vary() is False:
        return False, None
    net = {line: size for line, size in watch.net[HEAP].items() if size > 0} if watch else {}
    if not watch or not net:
        return any(is_a(node.example, _CONVOLUTIONS + _TRANSPOSED) for _, node in look.walk.top.descendants()), None
    forward = {
        line: size
        for line, size in net.items()
        if "convolution" in watch.kernels.get(line, ()) or _CONVOLVES.search(source.location(*line).source)
    }
    in_kernels = sum(size for line, size in net.items() if line in forward or line in watch.kernels)
    if not forward or in_kernels < 0.6 * sum(watch.net[HEAP].values()):
        return False, None
    line = max(forward, key=forward.__getitem__)
    return True, source.location(*line, hint=True) if line[1] else None


class GraphCache:
    """MPS compiles a graph for each shape. The driver's memory then grows while the tensors' does not."""

    def __init__(self) -> None:
        self._beyond_tensors = Series(tolerance=_LEAST_GRAPH_CACHE / 4)

    def suspects(self, look: Inspection) -> Iterator[Suspect]:
        readings = look.at.readings
        if "mps/driver" in readings and not look.final:
            # Series compares sizes by ratio too, so keep them well above zero.
            self._beyond_tensors.add(Point(look.at, readings["mps/driver"] - readings["mps/allocated"] + (1 << 44)))
        rise = self._beyond_tensors.rise(least_rises=2 if look.urgent else 3)
        if rise is None or rise.size < 2 * gauge_change(rise.first.at, rise.last.at, "mps/allocated"):
            return
        if not look.urgent and (rise.size < _LEAST_GRAPH_CACHE or not look.curves.growth("mps/used")):
            look.pending = True
            return
        rate, steady = rise.size / rise.steps, rise.late_share >= 0.42
        suspect = Suspect(frozenset(["unheld mps"]), "growing", "compile_cache", "mps", rate, rise.size, rise.first.at)
        if not steady:  # the shapes are beginning to repeat
            suspect.verdict = "waiting"
        elif rise.epochs >= 2:
            suspect.verdict = "leak"
        suspect.leak_at_end, suspect.trains = steady, rise.trains
        suspect.contents = f"{format_bytes(rise.size)} more in the driver, and none of it in tensors"
        suspect.explanation, suspect.fix = advise("graph_cache")
        yield suspect
