"""Compares `chunked_apply`'s outputs for a sample with those for its parts."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from leakcb.chunking.checks import rounding
from leakcb.chunking.checks.guard import varies
from leakcb.chunking.checks.refusal import AMONG_THE_INPUTS, Refusal, Unrepeatable, depends_on_split
from leakcb.chunking.checks.sampling import RowSample
from leakcb.chunking.checks.tape import TapeNode, ancestors
from leakcb.chunking.checks.trials import Trial, Trials
from leakcb.chunking.checks.verify import CheckResult, SplitCheck
from leakcb.chunking.nesting import Nest
from leakcb.chunking.outputs import Layout

# A difference this many times larger than that between two equal calls is no noise.
_ABOVE_NOISE = 10
# A function that seems to look across rows is tried on so many more samples, since a threshold may hide that in one.
_MORE_SAMPLES = 12


@dataclasses.dataclass
class _RowTrial:
    trial: Trial
    outputs: dict[str, Tensor]
    nodes: list[TapeNode]


class RowCheck(SplitCheck):
    """Its result's value is true if the function draws no random numbers."""

    #: Whether the function's calls suggest that it looks across rows.
    _is_suspect = False
    #: What the first trial of a comparison returned, which the others must match as real chunks must.
    _layout: Layout | None = None

    def across_sizes(self, chosen: list[RowSample]) -> CheckResult:
        self._is_suspect = False
        self._layout = None
        is_telling = [self._compare_with_parts(sample) for sample in chosen]
        if self._is_suspect:
            for sample in chosen[0].shifted(self.batch.rows, _MORE_SAMPLES):
                self._compare_with_parts(sample)
        return CheckResult(not self.trials.is_random, lasts=is_telling[0] and not self._is_suspect)

    def at_one_size(self, sample: RowSample) -> CheckResult:
        self._layout = None
        (whole,) = self._series(sample.rows)
        if sample.first:
            self._require_repeatable(sample, whole.outputs, 0)
            if problem := self._effect_of_other_rows(sample):
                raise mixed_rows(self.trials, problem)
        return CheckResult(not self.trials.is_random, lasts=True)

    def _series(self, *chunks: Sequence[int], jitter: float = 0) -> list[_RowTrial]:
        runs = []
        with self.trials.series():
            for rows in chunks:
                trial = self.trials.run(rows, jitter=jitter)
                self.trials.refuse_what_was_seen()
                nest = Nest(trial.result)
                trial.result = None
                self._layout = self._layout or Layout(nest, self.batch.dims)
                self._layout.check(nest, len(rows))
                nodes = list(map(trial.watcher.node_of, nest.tensors.values()))
                # An output may be a buffer that the next call overwrites.
                outputs = {path: tensor.detach().clone() for path, tensor in sorted(nest.tensors.items())}
                runs.append(_RowTrial(trial, outputs, nodes))
        return runs

    def _compare_with_parts(self, sample: RowSample) -> bool:
        """Return whether the sample has shown enough to speak for other data."""
        dim = self.batch.dim
        (whole,) = self._series(sample.rows)
        first, second = self._series(sample.first, sample.second)
        self.trials.refuse_prefixes(whole.trial, second.trial)
        # A number that Python reads once for any rows is a statistic of them. Models read those only as a check.
        reads_once = 0 < len(whole.trial.watcher.numbers) == len(first.trial.watcher.numbers)
        self._is_suspect |= reads_once and all(node.is_cheap for node in whole.nodes)
        self._is_suspect |= pools_rows(whole.nodes, first.nodes)
        self.job.buffer.check_values(whole.outputs, is_sample=True)
        for path in whole.outputs:
            joined = torch.cat([first.outputs[path], second.outputs[path]], dim)
            self._compare_output(sample, whole.outputs, path, joined)
        # Equal rows would pass whatever the function does with them.
        return all(varies(tensor, dim) for tensor in whole.outputs.values())

    def _compare_output(self, sample: RowSample, whole: dict[str, Tensor], path: str, joined: Tensor) -> None:
        """Refuse a difference, unless noise or rounding explains it."""
        trials = self.trials
        found = self._difference(whole[path], joined)
        if found is None:
            return
        self._require_repeatable(sample, whole, found.largest)
        if trials.is_random:
            if problem := self._effect_of_other_rows(sample):
                raise mixed_rows(trials, problem)
            return
        # Kernels round by the chunk's size, which may flip an argmax here and there. At one size they do not.
        if not self._is_suspect and not self._effect_of_other_rows(sample):
            if self._is_as_sensitive(sample, whole[path], path, found):
                return
            margin = trials.tolerance(joined) * found.scale
            is_systematic = rounding.is_systematic(whole[path], joined, margin, self.batch.dim)
            if not is_systematic and not self._place_matters(sample, whole):
                return
        raise mixed_rows(
            trials, f"output{path} differs {found}, between a chunk of {len(sample.rows)} rows and its two parts"
        )

    def _difference(self, a: Tensor, b: Tensor) -> rounding.Difference | None:
        return rounding.difference(a, b, self.trials.tolerance(a))

    def _require_repeatable(self, sample: RowSample, whole: dict[str, Tensor], split_difference: float) -> None:
        """Raise `Unrepeatable` if the function differs from itself by about as much as the splits do."""
        (again,) = self._series(sample.rows)
        for path, tensor in whole.items():
            noise = self._difference(tensor, again.outputs[path])
            if noise and split_difference < _ABOVE_NOISE * noise.largest:
                raise Unrepeatable

    def _effect_of_other_rows(self, sample: RowSample) -> str | None:
        """Replace some rows and look at the rest. The shape stays, and with it each row's noise and rounding."""
        (whole,) = self._series(sample.rows)
        random_state = self.trials.random_state
        cut = len(sample.first)
        kept = [(0, cut), (cut, len(sample.second))]
        for rows, span in zip(sample.replaced(self.batch.rows), kept, strict=True):
            (other,) = self._series(rows)
            if self.trials.random_state != random_state:
                continue  # The values decide how many numbers are drawn, so the other rows' noise has moved.
            for path, tensor in whole.outputs.items():
                mine = tensor.narrow(self.batch.dim, *span)
                theirs = other.outputs[path].narrow(self.batch.dim, *span)
                if found := self._difference(mine, theirs):
                    return f"output{path} differs {found}, when other rows of the chunk are replaced"
        return None

    def _is_as_sensitive(self, sample: RowSample, whole: Tensor, path: str, found: rounding.Difference) -> bool:
        """Whether rounding the inputs changes the output as much, as where large numbers cancel."""
        (jittered,) = self._series(sample.rows, jitter=self.trials.tolerance(whole) / _ABOVE_NOISE)
        noise = self._difference(whole, jittered.outputs[path])
        return noise is not None and found.largest < 4 * noise.largest and found.share < 4 * noise.share

    def _place_matters(self, sample: RowSample, whole: dict[str, Tensor]) -> bool:
        (swapped,) = self._series(sample.second + sample.first)
        restored = [tensor.roll(len(sample.first), self.batch.dim) for tensor in swapped.outputs.values()]
        return any(map(self._difference, whole.values(), restored))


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


def mixed_rows(trials: Trials, problem: str, remedy: str | None = None) -> Refusal:
    """A refusal that names the likely reason."""
    dim = trials.batch.dim
    problem += ". Likely reason: "
    if names := trials.batch.unsplit_arguments():
        return depends_on_split(f"{problem}{names[0]} has one entry a row but is not split", AMONG_THE_INPUTS)
    if trials.batch_norm() is not None:  # It runs unseen in a scripted model.
        return trials.batch_norm_refusal(problem)
    if dim == 0 and any(getattr(each, "batch_first", True) is False for each in trials.callee.modules.values()):
        return depends_on_split(
            f"{problem}rows depend on each other, since a layer with batch_first=False takes dim 0 for the sequence",
            "Pass dim=1, or make the layer with batch_first=True",
        )
    if dim == 0:
        usual_remedy = "Split along another dim, or do that step outside the function"
    else:
        usual_remedy = f"For a convolution pass dim=({dim},), which gives tiles an overlap. Otherwise split elsewhere"
    return depends_on_split(
        f"{problem}rows depend on each other or on their place in the chunk, as with a mean, a softmax or attention "
        f"along dim {dim}",
        remedy or usual_remedy,
    )
