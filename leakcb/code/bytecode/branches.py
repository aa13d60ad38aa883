"""Which conditional jumps and errors decide whether an instruction runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from leakcb.code.bytecode.graph import RAISES, FlowGraph, Handler


class Branch(NamedTuple):
    """A way in which an instruction depends on a conditional jump."""

    test: int
    jumps: bool
    """Whether it is taking the jump, and not passing it, that leads to the instruction."""
    necessary: bool
    ends_loop: bool


class Branches:
    """`names` are those of the instructions. A set of instructions is kept as the bits of an integer."""

    def __init__(self, graph: FlowGraph, names: Sequence[str]) -> None:
        self._graph = graph
        self._may_follow = [0] * len(names)
        """For each instruction, those that may follow it within one round of its loop."""
        self._must_follow = [0] * len(names)
        self._only_raising: set[int] = set()
        """The instructions from which every path ends in a `raise`."""
        for index in reversed(graph.order):
            self._note(index, raises=names[index] in RAISES)
        # A test that only guards a `raise` decides nothing.
        self._tests = [index for index in graph.order if "_IF_" in names[index] and len(self._going_on(index)) != 1]
        self._exit_lines = {
            loop: graph.lines_of(index for index in loop if not loop.issuperset(self._going_on(index)))
            for loop in graph.loops
        }

    def handlers_at(self, index: int) -> Iterator[Handler]:
        """The `try` blocks that must have raised an error for this instruction to run."""
        for start, handler in self._graph.handlers.items():
            without_error = any(self._may_reach(after, index) for after in self._graph.successors[start])
            if self._may_reach(handler.target, index) and not without_error:
                yield handler

    def at(self, index: int) -> Iterator[Branch]:
        for test in self._tests:
            if test == index or not self._may_follow[test] >> index & 1:
                continue
            # Before Python 3.14 the first test of a `while` stands outside of its loop, on the same line as the others.
            ended = [loop for loop, lines in self._exit_lines.items() if self._graph.lines[test] in lines]
            if not self._can_decide(test, index, ended):
                continue
            ends_loop = any(index in loop for loop in ended)
            may_if_passed, may_if_taken = self._outcomes(self._may_follow, test, index)
            must_if_passed, must_if_taken = self._outcomes(self._must_follow, test, index)
            if may_if_passed != may_if_taken:
                yield Branch(test, may_if_taken, necessary=True, ends_loop=ends_loop)
            elif must_if_passed or must_if_taken:
                yield Branch(test, must_if_taken, necessary=False, ends_loop=ends_loop)

    def _can_decide(self, test: int, index: int, ended: list[frozenset[int]]) -> bool:
        """`ended` has the loops that the test can end."""
        graph = self._graph
        loop = next((loop for loop in graph.loops if test in loop or loop in ended), None)
        if loop is None or index in loop:
            return not self._must_follow[test] >> index & 1
        if not ended:
            return False
        # What follows a loop depends on a test in it only if no other exit leads there, as just before a `break`.
        others = (each for each in loop if graph.lines[each] != graph.lines[test])
        exits = [after for each in others for after in graph.successors[each] if after not in loop]
        return bool(exits) and not any(self._may_reach(after, index) for after in exits)

    def _may_reach(self, start: int, index: int) -> bool:
        return bool(self._may_follow[start] >> index & 1)

    def _outcomes(self, table: list[int], test: int, index: int) -> list[bool]:
        """What the table says of the instruction if the jump is passed, and if it is taken."""
        return [
            (test, after) not in self._graph.back_edges and bool(table[after] >> index & 1)
            for after in self._graph.successors[test]
        ]

    def _going_on(self, index: int) -> list[int]:
        return [after for after in self._graph.successors[index] if after not in self._only_raising]

    def _note(self, index: int, *, raises: bool) -> None:
        """Fill the tables for an instruction whose successors are in them."""
        graph = self._graph
        successors = graph.successors[index]
        if raises or (successors and self._only_raising.issuperset(successors)):
            self._only_raising.add(index)
        may = 0
        for after in graph.forward_edges(index):
            may |= self._may_follow[after]
        must = -1 if successors else 0
        for after in self._going_on(index) or successors:
            if (index, after) in graph.back_edges:
                # The end of a round rules out the rest of the loop, and nothing beyond it.
                loop = next((each for each in graph.loops if index in each and after in each), ())
                must &= ~sum(1 << each for each in loop)
            else:
                must &= self._must_follow[after]
        self._may_follow[index] = may | 1 << index
        self._must_follow[index] = must | 1 << index
