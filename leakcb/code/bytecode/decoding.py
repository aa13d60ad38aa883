"""Turns a code object into a `Routine`, by running its instructions on a stack of expressions."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Iterator
from dis import Instruction
from types import CodeType

from leakcb.code.bytecode import instructions
from leakcb.code.bytecode.branches import Branches
from leakcb.code.bytecode.graph import FlowGraph
from leakcb.code.bytecode.routine import Access, Condition, Does, Expr, Op, Routine, Statement

# This fills the slot that a call has for `self`, and stands for a variable that a comprehension puts aside.
_NULL = Expr(Op.UNKNOWN)
_UNKNOWN = Expr(Op.UNKNOWN)
_NONE = Expr(Op.CONSTANT)
# Python 3.10 has an instruction for each operator.
_OPERATORS = {"ADD": "+", "SUBTRACT": "-", "MULTIPLY": "*", "MODULO": "%", "OR": "|", "MATRIX_MULTIPLY": "@"}
_OPERATORS |= {"FLOOR_DIVIDE": "//", "TRUE_DIVIDE": "/", "AND": "&"}
_COMPARISONS = {"IS_OP": ("is", "is not"), "CONTAINS_OP": ("in", "not in")}
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
_TESTS = [opcode for name, opcode in dis.opmap.items() if "_IF_" in name and opcode < 256]
_INSTRUCTION_COST = 12


def count_instructions(code: CodeType) -> int:
    opcodes = code.co_code[::2]
    return len(opcodes) - opcodes.count(0)  # Zeros are the interpreter's caches.


def decoding_cost(code: CodeType) -> int:
    """In units of effort. Each statement is checked against each test, so the cost is not linear."""
    tests = sum(map(code.co_code[::2].count, _TESTS))
    return count_instructions(code) * (_INSTRUCTION_COST + tests // 2)


def decode(code: CodeType) -> Routine:
    """Raises `UnknownBytecodeError` for a version of Python or an instruction that is not known."""
    instructions.require_known_python()
    # Code objects from two files can be equal, so the file is part of the cache's key.
    return _decode(code, code.co_filename)


@functools.lru_cache(maxsize=128)
def _decode(code: CodeType, _file: str) -> Routine:
    return _Decoder(code).run()


class _Decoder:
    """Visits each instruction once. `instructions.METHODS` says which of the public methods decodes it."""

    def __init__(self, code: CodeType) -> None:
        self._instructions = list(dis.get_instructions(code))
        self._names = [each.opname for each in self._instructions]
        if not instructions.METHODS.keys() >= set(self._names):
            raise instructions.refusal()
        self._routine = Routine(code)
        self._graph = self._routine.graph = FlowGraph(code, self._instructions)
        self._routine.loops = self._graph.loops
        self._index = 0
        self._stack: list[Expr] = []
        self._keywords: tuple[str, ...] = ()
        self._tests: dict[int, tuple[Expr, bool]] = {}
        """Each conditional jump's test, and the outcome on which it jumps."""
        self._subscripts: dict[int, Expr] = {}

    def run(self) -> Routine:
        graph = self._graph
        stacks: dict[int, list[Expr]] = {}
        for index in graph.order:
            self._index = index
            self._stack = stacks.pop(index, [])
            self._routine.operands.setdefault(graph.lines[index], set()).update(self._stack)
            for after, stack in zip(graph.successors[index], self._execute(self._instructions[index]), strict=False):
                stacks[after] = _merged(stacks[after], stack) if after in stacks else stack
        branches = Branches(graph, self._names)
        loop_lines = {loop: graph.lines_of(loop) for loop in graph.loops}
        for statement in self._routine.statements:
            statement.loops = tuple(lines for loop, lines in loop_lines.items() if statement.index in loop)
            statement.conditions = tuple(self._conditions(branches, statement.index))
        return self._routine

    def _conditions(self, branches: Branches, index: int) -> Iterator[Condition]:
        lines = self._graph.lines
        for branch in branches.at(index):
            test, jumps_on = self._tests[branch.test]
            needed = jumps_on == branch.jumps
            yield Condition(test, needed, lines[branch.test], necessary=branch.necessary, ends_loop=branch.ends_loop)
        for handler in branches.handlers_at(index):
            subscripts = tuple(each for at, each in self._subscripts.items() if at in handler.covered)
            yield Condition(Expr(Op.RAISES, None, subscripts), needed=True, line=lines[handler.covered.start])

    def _execute(self, instruction: Instruction) -> list[list[Expr]]:
        """The stack with which each of its successors begins."""
        name = instruction.opname
        if name == "SEND":
            return [_moved(self._stack, _effect(instruction, jump=True))]
        if len(self._graph.successors[self._index]) < 2:
            getattr(self, instructions.METHODS[name])(instruction)
            return [self._stack]
        passed, taken = (_moved(self._stack, _effect(instruction, jump=jump)) for jump in (False, True))
        top = self._top()
        if name == "FOR_ITER":
            passed[-1] = Expr(Op.ELEMENT, None, (top,))
            self._note_comprehension(self._top(2), top)
        elif "_IF_" in name:
            test = Expr(Op.COMPARISON, "is", (top, _NONE)) if name.endswith("NONE") else top
            self._tests[self._index] = test, "FALSE" not in name and "NOT" not in name
            self._add(Does.TEST, test)
        return [passed, taken]

    def _note_comprehension(self, result: Expr, iterable: Expr) -> None:
        """A loop is a comprehension's if an empty collection lies on the stack under what it goes through."""
        if result.op is Op.COLLECTION and not result.parts and result.value != "tuple":
            result.value = "comprehension"
            result.parts = (iterable,)
            own = next((loop for loop in self._graph.loops if self._index in loop), frozenset())
            self._routine.loops = [loop for loop in self._routine.loops if not loop <= own]

    def _add(self, does: Does, value: Expr, target: Expr | None = None) -> None:
        line = self._graph.lines[self._index]
        self._routine.statements.append(Statement(does, value, line, target, self._index))

    def _note_access(self, place: Expr, *, reads: bool) -> None:
        self._routine.accesses.append(Access(place, reads, self._index, self._graph.lines[self._index]))

    def _access(self, verb: str, place: Expr) -> None:
        if place.name:
            self._note_access(place, reads=verb not in ("STORE", "DELETE"))
        if verb == "DELETE":
            self._add(Does.DELETE, place)
        elif verb != "STORE":
            self._stack.append(place)
        elif (value := self._pop(1)[0]) is not _NULL:
            self._add(Does.STORE, value, place)

    def _top(self, depth: int = 1) -> Expr:
        """An error's handler starts with an empty stack, so there may be too few values."""
        return self._stack[-depth] if len(self._stack) >= depth else _UNKNOWN

    def _pop(self, count: int) -> tuple[Expr, ...]:
        """The deepest comes first."""
        popped = tuple(self._top(depth) for depth in range(count, 0, -1))
        self._stack = _moved(self._stack, -count)
        return popped

    def _pop_operands(self, instruction: Instruction) -> tuple[Expr, ...]:
        """For an instruction with one result."""
        return self._pop(1 - _effect(instruction))

    def _push(self, op: Op, value: object = None, parts: tuple[Expr, ...] = ()) -> None:
        expr = Expr(op, value, parts)
        self._stack.append(expr)

    def nothing(self, _: Instruction) -> None:
        """The `CALL` that follows a `PRECALL` takes the operands of both."""

    def move(self, instruction: Instruction) -> None:
        self._stack = _moved(self._stack, _effect(instruction))

    def null(self, _: Instruction) -> None:
        self._stack.append(_NULL)

    def put_aside(self, instruction: Instruction) -> None:
        """A comprehension saves a variable that has the name of one of its own, and restores it afterwards."""
        self._note_access(Expr(Op.LOCAL, instruction.argval), reads=True)
        self._stack.append(_NULL)

    def constant(self, instruction: Instruction) -> None:
        if instruction.opname == "RETURN_CONST":
            self._add(Does.RETURN, _constant(instruction.argval))
        else:
            self._stack.append(_constant(instruction.argval))

    def variable(self, instruction: Instruction) -> None:
        """From Python 3.13, one instruction may load or store two variables."""
        words = instruction.opname.split("_")
        op = Op.GLOBAL if words[1] in ("GLOBAL", "NAME") else Op.LOCAL
        verbs = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
        names = instruction.argval if len(verbs) > 1 else [instruction.argval]
        for verb, name in zip(verbs, names, strict=True):
            self._access(verb, Expr(op, name))
        if op is Op.GLOBAL and _effect(instruction) == 2:  # It is about to be called.
            self._stack.insert(-1 if sys.version_info < (3, 13) else len(self._stack), _NULL)

    def attribute(self, instruction: Instruction) -> None:
        (owner,) = self._pop(1)
        effect_of_method = 1
        if instruction.opname == "LOAD_SUPER_ATTR":
            owner = Expr(Op.CALL, (), self._pop(2)[:1])
            effect_of_method = -1
        self._access(instruction.opname.partition("_")[0], Expr(Op.ATTRIBUTE, instruction.argval, (owner,)))
        if _effect(instruction) == effect_of_method:
            self._stack.append(_NULL)

    def special_method(self, instruction: Instruction) -> None:
        """Python 3.14 calls `__enter__` like any method. In the other versions its result is unknown."""
        if "enter" in instruction.argrepr:
            self._stack[-1] = _UNKNOWN
        self._stack.append(_NULL)

    def subscript(self, instruction: Instruction) -> None:
        if instruction.opname.endswith("SLICE"):
            self._push(Op.SLICE, None, self._pop(2))
        item = self._subscripts[self._index] = Expr(Op.ITEM, None, self._pop(2))
        self._access(instruction.opname.partition("_")[0], item)

    def arithmetic(self, instruction: Instruction) -> None:
        kind, _, word = instruction.opname.partition("_")
        operator = instruction.argrepr if word == "OP" else _OPERATORS.get(word, "?")
        if kind == "INPLACE":
            operator += "="
        if operator == "[]":
            self.subscript(instruction)
        else:
            self._push(Op.ARITHMETIC, operator, self._pop(2))

    def comparison(self, instruction: Instruction) -> None:
        operators = _COMPARISONS.get(instruction.opname)
        operator = operators[bool(instruction.arg)] if operators else instruction.argval
        self._push(Op.COMPARISON, operator, self._pop(2))

    def unary(self, instruction: Instruction) -> None:
        self._push(Op.UNARY, "not" if instruction.opname == "UNARY_NOT" else "-", self._pop(1))

    def build(self, instruction: Instruction) -> None:
        kind = instruction.opname.rpartition("_")[2].lower()
        parts = self._pop_operands(instruction)
        if kind == "slice":
            self._push(Op.SLICE, None, parts[:2])
        else:
            self._push(Op.COLLECTION, kind, parts)

    def add_to_collection(self, instruction: Instruction) -> None:
        added = self._pop(-_effect(instruction))
        collection = self._top(instruction.arg or 1)
        if collection.op is Op.COLLECTION:
            collection.parts += added

    def unpack(self, instruction: Instruction) -> None:
        count = _effect(instruction) + 1
        (whole,) = self._pop(1)
        fields = [Expr(Op.FIELD, index, (whole,)) for index in range(count)]
        if whole.op is Op.COLLECTION and whole.value == "tuple" and len(whole.parts) == count:
            fields = list(whole.parts)
        elif whole.op is Op.CONSTANT and type(whole.value) is tuple and len(whole.value) == count:
            fields = [Expr(Op.CONSTANT, value) for value in whole.value]
        self._stack += reversed(fields)

    def keywords(self, instruction: Instruction) -> None:
        self._keywords = self._routine.code.co_consts[instruction.arg or 0]

    def call(self, instruction: Instruction) -> None:
        name = instruction.opname
        parts = self._pop((instruction.arg or 0) + 2) if name == "CALL" else self._pop_operands(instruction)
        if name.endswith("_KW"):
            self._keywords = parts[-1].value or ()
            parts = parts[:-1]
        self._push(Op.CALL, self._keywords, tuple(part for part in parts if part is not _NULL) or (_UNKNOWN,))
        self._add(Does.CALL, self._top())
        self._keywords = ()

    def function(self, instruction: Instruction) -> None:
        codes = [part for part in self._pop_operands(instruction) if part.code]
        self._stack.append(codes[-1] if codes else _UNKNOWN)
        self._note_access(self._top(), reads=True)

    def swap(self, instruction: Instruction) -> None:
        deep, *middle, top = self._pop(instruction.argval)
        self._stack += [top, *middle, deep]

    def rotate(self, instruction: Instruction) -> None:
        *rest, top = self._pop(_ROTATIONS.get(instruction.opname, instruction.argval))
        self._stack += [top, *rest]

    def copy(self, instruction: Instruction) -> None:
        if instruction.opname == "DUP_TOP_TWO":
            self._stack += [self._top(2), self._top()]
        else:
            self._stack.append(self._top(instruction.arg or 1))

    def discard(self, _: Instruction) -> None:
        (value,) = self._pop(1)
        for last in self._routine.statements[-1:]:
            last.discarded |= last.does is Does.CALL and last.value is value

    def iterate(self, _: Instruction) -> None:
        self._add(Does.ITERATE, self._top())

    def give_back(self, _: Instruction) -> None:
        self._add(Does.RETURN, self._pop(1)[0])
        self._stack.append(_UNKNOWN)  # A `yield` has a value of its own.

    def throw(self, _: Instruction) -> None:
        self._add(Does.RAISE, self._top())


def _constant(value: object) -> Expr:
    """Python 3.14 makes a constant of the subscript in `x[:8]` or `x[:, :8]`, which the other versions build."""
    if type(value) is slice:
        return Expr(Op.SLICE, None, (_constant(value.start), _constant(value.stop)))
    if type(value) is tuple and slice in map(type, value):
        return Expr(Op.COLLECTION, "tuple", tuple(map(_constant, value)))
    return Expr(Op.CONSTANT, value)


def _effect(instruction: Instruction, *, jump: bool = False) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _moved(stack: list[Expr], effect: int) -> list[Expr]:
    """A copy that is deeper or shallower by this much."""
    return stack[:effect] if effect < 0 else stack + [_UNKNOWN] * effect


def _merged(first: list[Expr], second: list[Expr]) -> list[Expr]:
    """Where two paths meet with different expressions, the stack gets both. The stacks are lined up at their tops."""
    pairs = zip(first[::-1], second[::-1], strict=False)
    return [a if a is b else Expr(Op.EITHER, None, (a, b)) for a, b in pairs][::-1]
