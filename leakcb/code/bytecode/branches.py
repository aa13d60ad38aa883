"""The loops and branches of a code object. Instructions are known by their index."""

from __future__ import annotations

import dis
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT")
_RETURNS, _RAISES = ("RETURN_VALUE", "RETURN_CONST"), ("RAISE_VARARGS", "RERAISE")


class Branch(NamedTuple):
    """A way in which an instruction depends on a conditional jump."""

    test: int
    jumps: bool
    necessary: bool
    ends_loop: bool


class Handler(NamedTuple):
    """A `try` block's instructions, and where its errors go."""

    covered: range
    target: int


def successors(instructions: Sequence[dis.Instruction]) -> list[list[int]]:
    """For each instruction, those that can run next if nothing is raised. A jump's target comes last."""
    positions = {each.offset: index for index, each in enumerate(instructions)}

    def after(index: int, instruction: dis.Instruction) -> list[int]:
        name, following = instruction.opname, [index + 1] if index + 1 < len(instructions) else []
        if name in _RETURNS or name in _RAISES:
            return []
        if instruction.opcode not in _JUMPS or name.startswith("SETUP_") or name == "END_ASYNC_FOR":
            return following
        target = positions[instruction.argval]
        # The wait of an `await` is a small loop, which is left out.
        return [target] if name in _ALWAYS_JUMPS or name == "SEND" else [*following, target]

    return [after(*each) for each in enumerate(instructions)]


class ControlFlow:
    """Sets of instructions are kept as the bits of an integer."""

    def __init__(self, code: CodeType, instructions: Sequence[dis.Instruction], lines: Sequence[int]) -> None:
        self._instructions, self._lines = instructions, lines
        self._index = {each.offset: index for index, each in enumerate(instructions)}
        self.successors = successors(instructions)
        self._handlers = {handler.covered.start: handler for handler in self._find_handlers(code)}
        self.order, back_edges = self._search()
        self._loops = self._find_loops(back_edges)
        self._loop_lines = [frozenset(lines[index] for index in loop) for loop in self._loops]
        self._reached, self._certain = [0] * len(instructions), [0] * len(instructions)
        self._follow(back_edges)
        tests = (index for index in self.order if "_IF_" in instructions[index].opname)
        self._tests = [index for index in tests if len(self._going_on(index)) != 1]
        self._exits = [
            {lines[index] for index in loop if not loop.issuperset(self._going_on(index))} for loop in self._loops
        ]

    def loops_at(self, index: int) -> tuple[frozenset[int], ...]:
        return tuple(lines for loop, lines in zip(self._loops, self._loop_lines, strict=True) if index in loop)

    def handlers_at(self, index: int) -> list[Handler]:
        """The `try` blocks that must have raised an error for this instruction to run."""
        return [
            handler
            for start, handler in self._handlers.items()
            if self._reached[handler.target] >> index & 1
            and not any(self._reached[after] >> index & 1 for after in self.successors[start])
        ]

    def branches_at(self, index: int) -> Iterator[Branch]:
        """The jumps that decide whether this instruction runs. A test that only guards a `raise` decides nothing."""
        for test in self._tests:
            if test == index or not self._reached[test] >> index & 1:
                continue
            # Before Python 3.14 the first test of a `while` stands outside of its loop, on the same line as the others.
            leaves = [loop for loop, exits in zip(self._loops, self._exits, strict=True) if self._lines[test] in exits]
            ends_loop = any(index in loop for loop in leaves)
            inner = next((loop for loop in self._loops if test in loop or loop in leaves), None)
            if inner is not None and index not in inner:
                if not leaves or not self._is_way_out(test, index, inner):
                    continue
            elif self._certain[test] >> index & 1:
                continue
            reaches = [self._leads(self._reached, test, after, index) for after in self.successors[test]]
            if reaches[0] != reaches[-1]:
                yield Branch(test, reaches[-1], True, ends_loop)
            elif any(sure := [self._leads(self._certain, test, after, index) for after in self.successors[test]]):
                yield Branch(test, sure[-1], False, ends_loop)

    def _is_way_out(self, test: int, index: int, loop: frozenset[int]) -> bool:
        """Whether the instruction runs only when this test leaves the loop, as one just before a `break` does."""
        others = (each for each in loop if self._lines[each] != self._lines[test])
        call_paths = [after for each in others for after in self.successors[each] if after not in loop]
        return bool(call_paths) and not any(self._reached[after] >> index & 1 for after in call_paths)

    def _leads(self, table: list[int], source: int, after: int, index: int) -> bool:
        return self._rank[after] > self._rank[source] and bool(table[after] >> index & 1)

    def _going_on(self, index: int) -> list[int]:
        return [after for after in self.successors[index] if after not in self._doomed]

    def _find_handlers(self, code: CodeType) -> Iterator[Handler]:
        covered: dict[int, range] = {}
        for index, each in enumerate(self._instructions):
            if each.opname == "SETUP_FINALLY":  # Python 3.10 has no table.
                covered[self._index[each.argval]] = range(index, self._index[each.argval])
        for entry in getattr(dis.Bytecode(code), "exception_entries", ()):
            target, end = self._index[entry.target], self._index.get(entry.end, len(self._instructions))
            names = [each.opname for each in self._instructions[target : target + 2]]
            if names[0] == "END_ASYNC_FOR" or (names[0] == "PUSH_EXC_INFO" and names[-1] != "WITH_EXCEPT_START"):
                covered.setdefault(target, range(self._index[entry.start], end))
        return (Handler(indices, target) for target, indices in covered.items())

    def _edges(self, index: int) -> list[int]:
        handler = self._handlers.get(index)
        return [*self.successors[index], handler.target] if handler else self.successors[index]

    def _search(self) -> tuple[list[int], set[tuple[int, int]]]:
        """The instructions with each after those that lead to it, and the jumps that close a loop."""
        finished, back_edges, active, seen = [], set(), {0}, {0}
        stack = [(0, reversed(self._edges(0)))]
        while stack:
            index, edges = stack[-1]
            after = next(edges, None)
            if after is None:
                finished.append(stack.pop()[0])
                active.discard(index)
            elif after in active:
                back_edges.add((index, after))
            elif after not in seen:
                seen.add(after)
                active.add(after)
                stack.append((after, reversed(self._edges(after))))
        self._rank = {index: -place for place, index in enumerate(finished)}
        return finished[::-1], back_edges

    def _find_loops(self, back_edges: set[tuple[int, int]]) -> list[frozenset[int]]:
        """Innermost first."""
        before: dict[int, list[int]] = {}
        for index in self.order:
            for after in self._edges(index):
                before.setdefault(after, []).append(index)
        loops: dict[int, set[int]] = {}
        for last, head in back_edges:
            loop, pending = loops.setdefault(head, {head}), [last]
            while pending:
                if (index := pending.pop()) not in loop:
                    loop.add(index)
                    pending += before.get(index, ())
        # A `continue` goes to a while loop's first test, and the loop's end repeats that test. It is all one loop.
        ends = {head: {self._lines[last] for last, each in back_edges if each == head} for head in loops}
        whole = [
            loop
            for head, loop in loops.items()
            if not any(self._lines[other] in ends[head] and loop < loops[other] for other in loops)
        ]
        return sorted(map(frozenset, whole), key=len)

    def _follow(self, back_edges: set[tuple[int, int]]) -> None:
        """Note what may follow each instruction within one round of its loop, and what must."""
        self._doomed: set[int] = set()
        for index in reversed(self.order):
            afters = self.successors[index]
            if self._instructions[index].opname in _RAISES or (afters and self._doomed.issuperset(afters)):
                self._doomed.add(index)
            reached, certain = 0, -1
            for after in self._edges(index):
                reached |= 0 if (index, after) in back_edges else self._reached[after]
            for after in self._going_on(index) or afters:
                certain &= self._outside(index, after) if (index, after) in back_edges else self._certain[after]
            self._reached[index] = reached | 1 << index
            self._certain[index] = (certain if afters else 0) | 1 << index

    def _outside(self, last: int, head: int) -> int:
        """The end of a round rules out the rest of the loop, and nothing beyond it."""
        loop = next((each for each in self._loops if last in each and head in each), ())
        return ~sum(1 << index for index in loop)
