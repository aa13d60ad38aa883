"""Compares `chunked_apply`'s outputs for a sample with those for its parts."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from leakcb.chunking.checks import rounding
from leakcb.chunking.checks.refusal import AMONG_THE_INPUTS, Misfit, Refusal, Unrepeatable, depends_on_split
from leakcb.chunking.checks.sampling import Sample, replaced, shifted
from leakcb.chunking.checks.tape import TapeNode, ancestors
from leakcb.chunking.checks.trials import Trial, Trials
from leakcb.chunking.checks.verify import ComparisonResult
from leakcb.chunking.checks.witness import varies
from leakcb.chunking.nesting import Nest
from leakcb.chunking.outputs import Layout, check_rows

Outputs = dict[str, Tensor]

# A difference this many times larger than that between two equal calls is no noise.
_ABOVE_NOISE = 10
# A function that seems to look across rows is tried on so many more samples, since a threshold may hide that in one.
_MORE_SAMPLES = 12


@dataclasses.dataclass
class _Run:
    trial: Trial
    outputs: Outputs
    nodes: list[TapeNode]


class RowComparison:
    """Its verdict says whether the function may draw random numbers. `inspect` sees each sample's outputs."""

    fewest_rows = 0

    def __init__(self, inspect: Callable[[Mapping[str, Tensor]], None] | None = None) -> None:
        self._inspect = inspect
        self._is_suspect = False

    def unchecked(self) -> ComparisonResult[bool]:
        return ComparisonResult(True)

    def across_sizes(self, trials: Trials, sample: list[Sample]) -> ComparisonResult[bool]:
        self._is_suspect = False
        is_telling = [self._compare(trials, each) for each in sample]
        for each in shifted(trials.batch, sample[0], _MORE_SAMPLES) if self._is_suspect else ():
            self._compare(trials, each)
        return ComparisonResult(trials.is_random, is_telling[0] and not self._is_suspect)

    def at_one_size(self, trials: Trials, sample: Sample) -> ComparisonResult[bool]:
        (whole,) = _series(trials, sample.rows)
        if sample.first:
            _refuse_noise(trials, sample, whole.outputs, None)
            if problem := _other_rows_matter(trials, sample):
                raise mixed_rows(trials, problem)
        return ComparisonResult(trials.is_random, lasts=True)

    def _compare(self, trials: Trials, sample: Sample) -> bool:
        """Return whether the sample has shown enough to speak for other data."""
        dim = trials.batch.dim
        (whole,) = _series(trials, sample.rows)
        first, second = _series(trials, sample.first, sample.second)
        trials.refuse_prefixes(whole.trial, second.trial)
        for part, rows in ((first, sample.first), (second, sample.second)):
            _check_fit(trials, whole.outputs, part.outputs, len(rows))
        # A number that Python reads once for any rows is a statistic of them. Models read those only as a check.
        reads_once = 0 < len(whole.trial.mode.numbers) == len(first.trial.mode.numbers)
        self._is_suspect |= reads_once and all(node.is_cheap for node in whole.nodes)
        self._is_suspect |= pools_rows(whole.nodes, first.nodes)
        if self._inspect:
            self._inspect(whole.outputs)
        joined = {path: torch.cat([first.outputs[path], second.outputs[path]], dim) for path in whole.outputs}
        for path, tensor in whole.outputs.items():
            if found := rounding.difference(tensor, joined[path], trials.tolerance(tensor)):
                self._look_closer(trials, sample, whole.outputs, path, found, joined[path])
        # Equal rows would pass whatever the function does with them.
        return all(varies(tensor, dim) for tensor in whole.outputs.values())

    def _look_closer(
        self, trials: Trials, sample: Sample, whole: Outputs, path: str, found: rounding.Difference, joined: Tensor
    ) -> None:
        """Refuse a difference, unless noise or rounding explains it."""
        sizes = f"a chunk of {len(sample.rows)} rows and its two parts"
        problem = f"output{path} differs {found}, between {sizes}"
        _refuse_noise(trials, sample, whole, found)
        if trials.is_random:
            if other := _other_rows_matter(trials, sample):
                raise mixed_rows(trials, other)
            return
        # Kernels round by the chunk's size, which may flip an argmax here and there. At one size they do not.
        if self._is_suspect or _other_rows_matter(trials, sample):
            raise mixed_rows(trials, problem)
        if _is_as_sensitive(trials, sample, whole[path], path, found):
            return
        margin, dim = trials.tolerance(joined) * found.scale, trials.batch.dim
        if rounding.is_systematic(whole[path], joined, margin, dim) or _place_matters(trials, sample, whole):
            raise mixed_rows(trials, problem)


def pools_rows(whole: Iterable[TapeNode], part: Iterable[TapeNode]) -> bool:
    """Whether something that was made from the rows has one shape for two numbers of rows, as their maximum has."""

    def shapes(nodes: Iterable[TapeNode]) -> set[object]:
        made = [node for node in ancestors(nodes) if node.sources and not node.is_ragged]
        # A sum is taken before `autograd.grad` only to get each row's own derivative.
        summed = {parent for node in made if node.name == "grad" for parent in node.parents}
        kept = (node for node in made if node not in summed and not node.name.startswith(("input", "new_")))
        # A loop over the rows makes more tensors of one shape for more rows.
        return set(collections.Counter((node.name, node.shape) for node in kept).items())

    return bool(shapes(whole) & shapes(part))


def mixed_rows(trials: Trials, problem: str, way_out: str | None = None) -> Refusal:
    """A refusal that names the likely reason."""
    batch = trials.batch
    if names := batch.unsplit_arguments():
        return depends_on_split(
            f"{problem}. Likely reason: {names[0]} has one entry a row but is not split",
            AMONG_THE_INPUTS,
        )
    if trials.batch_norm() is not None:  # It runs unseen in a scripted model.
        return trials.batch_norm_refusal(f"{problem}. Likely reason: ")
    is_sequence_first = any(getattr(each, "batch_first", True) is False for each in trials.callee.modules.values())
    if is_sequence_first and batch.dim == 0:
        return depends_on_split(
            f"{problem}. Likely reason: rows depend on each other, since a layer with batch_first=False takes dim 0 "
            "for the sequence",
            "Pass dim=1, or make the layer with batch_first=True",
        )
    if way_out is None and batch.dim == 0:
        way_out = "Split along another dim, or do that step outside the function"
    elif way_out is None:
        way_out = f"For a convolution pass dim=({batch.dim},), which gives tiles an overlap. Otherwise split elsewhere"
    return depends_on_split(
        f"{problem}. Likely reason: rows depend on each other or on their place in the chunk, as with a mean, a "
        f"softmax or attention along dim {batch.dim}",
        way_out,
    )


def _series(trials: Trials, *chunks: Sequence[int], jitter: float = 0) -> list[_Run]:
    runs = []
    with trials.series():
        for rows in chunks:
            trial = trials.run(rows, jitter=jitter)
            trials.refuse_what_was_seen(trial)
            nest, trial.result = Nest(trial.result), None
            Layout(nest, trials.batch.dims)
            check_rows(nest, trials.batch.dim, len(rows))
            nodes = [trial.mode.node_of(tensor) for tensor in nest.tensors.values()]
            # An output may be a buffer that the next call overwrites.
            outputs = {path: tensor.detach().clone() for path, tensor in nest.tensors.items()}
            runs.append(_Run(trial, outputs, nodes))
    return runs


def _check_fit(trials: Trials, whole: Outputs, part: Outputs, rows: int) -> None:
    if whole.keys() != part.keys():
        raise Misfit("the output's structure differs between chunks; return the same fields for every chunk")
    for path, tensor in whole.items():
        if tensor.dtype != part[path].dtype:
            raise Misfit(f"the dtype of output{path} differs between chunks; cast it to one")
        if (expected := tensor.narrow(trials.batch.dim, 0, rows).shape) != part[path].shape:
            raise Refusal(
                f"the shape of output{path} differs between chunks: {tuple(part[path].shape)} where a larger chunk "
                f"implies {tuple(expected)}, so rows depend on each other. If the function pads them, pad every "
                "chunk's output to one shape, or pool over the length that varies."
            )


def _refuse_noise(trials: Trials, sample: Sample, whole: Outputs, found: rounding.Difference | None) -> None:
    """Raise `Unrepeatable` if the function differs from itself by about as much as the splits do."""
    (again,) = _series(trials, sample.rows)
    for path, tensor in whole.items():
        if tensor.shape != again.outputs[path].shape:
            raise Unrepeatable
        noise = rounding.difference(tensor, again.outputs[path], trials.tolerance(tensor))
        if noise and (found is None or found.largest < _ABOVE_NOISE * noise.largest):
            raise Unrepeatable


def _other_rows_matter(trials: Trials, sample: Sample) -> str | None:
    """Replace some rows and look at the rest. The shape stays, and with it each row's noise and rounding."""
    (whole,) = _series(trials, sample.rows)
    random_state, cut = trials.random_state, len(sample.first)
    kept = [(0, cut), (cut, len(sample.second))]
    for rows, span in zip(replaced(trials.batch, sample), kept, strict=True):
        (other,) = _series(trials, rows)
        if trials.random_state != random_state:
            continue  # The values decide how many numbers are drawn, so the other rows' noise has moved.
        for path, tensor in whole.outputs.items():
            mine, theirs = (each.narrow(trials.batch.dim, *span) for each in (tensor, other.outputs[path]))
            if mine.shape != theirs.shape:
                return f"output{path} has shape {tuple(mine.shape)} or {tuple(theirs.shape)}, by the rows beside it"
            if found := rounding.difference(mine, theirs, trials.tolerance(tensor)):
                return f"output{path} differs {found}, when other rows of the chunk are replaced"
    return None


def _is_as_sensitive(trials: Trials, sample: Sample, whole: Tensor, path: str, found: rounding.Difference) -> bool:
    """Whether rounding the inputs changes the output as much, as where large numbers cancel."""
    tolerance = trials.tolerance(whole)
    (jittered,) = _series(trials, sample.rows, jitter=tolerance / _ABOVE_NOISE)
    if jittered.outputs[path].shape != whole.shape:
        return False
    noise = rounding.difference(whole, jittered.outputs[path], tolerance)
    return noise is not None and found.largest < 4 * noise.largest and found.share < 4 * noise.share


def _place_matters(trials: Trials, sample: Sample, whole: Outputs) -> bool:
    (swapped,) = _series(trials, sample.second + sample.first)
    for path, tensor in whole.items():
        back = swapped.outputs[path].roll(len(sample.first), trials.batch.dim)
        if back.shape != tensor.shape or rounding.difference(tensor, back, trials.tolerance(tensor)):
            return True
    return False
