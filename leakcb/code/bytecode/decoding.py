"""Turns a code object into a `Routine`, by running its instructions on a stack of expressions.

An instruction that is not known here only moves the stack as `dis` says it does, so a new version of Python costs
some detail and no more.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType

from leakcb.code.bytecode.branches import ControlFlow
from leakcb.code.bytecode.routine import Condition, Does, Expr, Op, Routine, Statement

# This fills the slot that a call has for `self`, and stands for a variable that a comprehension puts aside.
_NULL, _UNKNOWN, _NONE = Expr(Op.UNKNOWN), Expr(Op.UNKNOWN), Expr(Op.CONSTANT)
_VARIABLES = {"FAST": Op.LOCAL, "DEREF": Op.LOCAL, "CLASSDEREF": Op.LOCAL, "GLOBAL": Op.GLOBAL, "NAME": Op.GLOBAL}
# Python 3.10 has an instruction for each operator.
_OPERATORS = {"ADD": "+", "SUBTRACT": "-", "MULTIPLY": "*", "MODULO": "%", "OR": "|", "MATRIX_MULTIPLY": "@"}
_OPERATORS |= {"FLOOR_DIVIDE": "//", "TRUE_DIVIDE": "/"}
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
_ADDS_TO_COLLECTION = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "MAP_ADD", "DICT_UPDATE", "DICT_MERGE")
_TESTS = [opcode for name, opcode in dis.opmap.items() if "_IF_" in name and opcode < 256]
_INSTRUCTION_COST = 12


def count_instructions(code: CodeType) -> int:
    opcodes = code.co_code[::2]
    return len(opcodes) - opcodes.count(0)  # Zeros are the interpreter's caches.


def decoding_cost(code: CodeType) -> int:
    """In units of effort. Each action is checked against each test, so the cost is not linear."""
    tests = sum(map(code.co_code[::2].count, _TESTS))
    return count_instructions(code) * (_INSTRUCTION_COST + tests // 2)


def decode(code: CodeType) -> Routine:
    # Code objects from two files can be equal.
    return _decode(code, code.co_filename)


@functools.lru_cache(maxsize=128)
def _decode(code: CodeType, _file: str) -> Routine:
    return _Decoder(code).run()


class _Decoder:
    """Visits each instruction once. Where two paths meet with different expressions, the stack gets both."""

    def __init__(self, code: CodeType) -> None:
        self._code, self._instructions = code, list(dis.get_instructions(code))
        by_offset = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
        self._lines = [by_offset.get(each.offset) or 0 for each in self._instructions]
        self._flow = ControlFlow(code, self._instructions, self._lines)
        self._stack: list[Expr] = []
        self._actions: list[tuple[int, Statement]] = []
        self._tests: dict[int, tuple[Expr, bool]] = {}
        """Each conditional jump's test, and the outcome on which it jumps."""
        self._subscripts: list[tuple[int, Expr]] = []
        self._index, self._keywords = 0, ()

    def run(self) -> Routine:
        stacks: dict[int, list[Expr]] = {}
        for index in self._flow.order:
            self._index = index
            instruction, afters = self._instructions[self._index], self._flow.successors[self._index]
            self._stack = stacks.pop(self._index, [])
            if len(afters) > 1 or instruction.opname == "SEND":
                results = self._jump(instruction)[-len(afters) :]
            else:
                _handler(instruction.opname)(self, instruction)
                results = [self._stack]
            for after, stack in zip(afters, results, strict=False):
                stacks[after] = _merged(stacks[after], stack) if after in stacks else stack
        for index, action in self._actions:
            action.loops, action.conditions = self._flow.loops_at(index), self._conditions(index)
        return Routine(self._code, [action for _, action in self._actions])

    def _conditions(self, index: int) -> tuple[Condition, ...]:
        found = []
        for branch in self._flow.branches_at(index):
            test, outcome = self._tests[branch.test]
            needed = outcome == branch.jumps
            found.append(Condition(test, needed, branch.necessary, branch.ends_loop, self._lines[branch.test]))
        for handler in self._flow.handlers_at(index):
            test = Expr(Op.RAISES, None, tuple(each for at, each in self._subscripts if at in handler.covered))
            found.append(Condition(test, True, True, False, self._lines[handler.covered.start]))
        return tuple(found)

    def _jump(self, instruction: dis.Instruction) -> list[list[Expr]]:
        """The stacks with which the next instruction and the jump's target begin."""
        name, top, before = instruction.opname, self._top(), self._stack
        stacks = []
        for jumps in (False, True):
            self._stack = list(before)
            self._move(dis.stack_effect(instruction.opcode, instruction.arg, jump=jumps))
            stacks.append(self._stack)
        if name == "FOR_ITER":
            stacks[0][-1] = Expr(Op.ELEMENT, None, (top,))
            if len(before) > 1 and (result := before[-2]).op is Op.COLLECTION and self._fills_next(result):
                result.value, result.parts = "comprehension", (top,)
        elif "_IF_" in name:
            test = Expr(Op.COMPARISON, "is", (top, _NONE)) if name.endswith("NONE") else top
            self._tests[self._index] = test, "FALSE" not in name and "NOT" not in name
            self._act(Does.TEST, test)
        return stacks

    def _fills_next(self, collection: Expr) -> bool:
        return not collection.parts and collection.value != "tuple"

    def _act(self, does: Does, value: Expr, target: Expr | None = None) -> None:
        self._actions.append((self._index, Statement(does, value, self._lines[self._index], target)))

    def _top(self, depth: int = 1) -> Expr:
        return self._stack[-depth] if len(self._stack) >= depth else _UNKNOWN

    def _pop(self, count: int) -> tuple[Expr, ...]:
        """The deepest comes first. An error's handler starts with an empty stack, so there may be too few."""
        popped = tuple(self._top(depth) for depth in range(count, 0, -1))
        del self._stack[max(0, len(self._stack) - count) :]
        return popped

    def _operands(self, instruction: dis.Instruction) -> tuple[Expr, ...]:
        """Pop what an instruction with one result takes."""
        return self._pop(1 - _effect(instruction))

    def _move(self, effect: int) -> None:
        self._pop(max(0, -effect))
        self._stack += [_UNKNOWN] * effect

    def _push(self, op: Op, value: object = None, parts: tuple[Expr, ...] = ()) -> None:
        self._stack.append(Expr(op, value, parts))

    def other(self, instruction: dis.Instruction) -> None:
        self._move(0 if instruction.opname == "PRECALL" else _effect(instruction))

    def constant(self, instruction: dis.Instruction) -> None:
        value = instruction.argval
        if type(value) is slice:
            self._push(Op.SLICE, None, (Expr(Op.CONSTANT, value.start), Expr(Op.CONSTANT, value.stop)))
        elif instruction.opname == "RETURN_CONST":
            self._act(Does.RETURN, Expr(Op.CONSTANT, value))
        else:
            self._push(Op.CONSTANT, value)

    def variable(self, instruction: dis.Instruction) -> None:
        """From Python 3.13, one instruction may load or store two variables."""
        words = instruction.opname.split("_")
        verbs = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
        names = instruction.argval if len(verbs) > 1 else [instruction.argval]
        for verb, name in zip(verbs, names, strict=True):
            self._access(verb, Expr(_VARIABLES[words[1]], name))
        if words[1] == "GLOBAL" and _effect(instruction) == 2:
            self._stack.insert(len(self._stack) - (sys.version_info < (3, 13)), _NULL)

    def attribute(self, instruction: dis.Instruction) -> None:
        owner = self._pop(1)
        if instruction.opname == "LOAD_SUPER_ATTR":
            owner = (Expr(Op.CALL, (), self._pop(2)[:1]),)
        self._access(instruction.opname.partition("_")[0], Expr(Op.ATTRIBUTE, instruction.argval, owner))
        if _effect(instruction) == (-1 if instruction.opname == "LOAD_SUPER_ATTR" else 1):
            self._stack.append(_NULL)

    def subscript(self, instruction: dis.Instruction) -> None:
        if instruction.opname.endswith("SLICE"):
            self._push(Op.SLICE, None, self._pop(2))
        item = Expr(Op.ITEM, None, self._pop(2))
        self._subscripts.append((self._index, item))
        self._access(instruction.opname.partition("_")[0], item)

    def _access(self, verb: str, place: Expr) -> None:
        if verb == "DELETE":
            self._act(Does.DELETE, place)
        elif verb != "STORE":
            self._stack.append(place)
        elif (value := self._pop(1)[0]) is not _NULL:
            self._act(Does.STORE, value, place)

    def arithmetic(self, instruction: dis.Instruction) -> None:
        kind, _, word = instruction.opname.partition("_")
        operator = instruction.argrepr if word == "OP" else _OPERATORS.get(word, "?") + "=" * (kind == "INPLACE")
        if operator == "[]":
            self.subscript(instruction)
        else:
            self._push(Op.ARITHMETIC, operator, self._pop(2))

    def comparison(self, instruction: dis.Instruction) -> None:
        operators = {"IS_OP": ("is", "is not"), "CONTAINS_OP": ("in", "not in")}.get(instruction.opname)
        self._push(Op.COMPARISON, operators[bool(instruction.arg)] if operators else instruction.argval, self._pop(2))

    def unary(self, instruction: dis.Instruction) -> None:
        self._push(Op.UNARY, "not" if instruction.opname == "UNARY_NOT" else "-", self._pop(1))

    def build(self, instruction: dis.Instruction) -> None:
        kind, parts = instruction.opname.rpartition("_")[2].lower(), self._operands(instruction)
        self._push(*((Op.SLICE, None, parts[:2]) if kind == "slice" else (Op.COLLECTION, kind, parts)))

    def add_to_collection(self, instruction: dis.Instruction) -> None:
        added = self._pop(-_effect(instruction))
        if (collection := self._top(instruction.arg or 1)).op is Op.COLLECTION:
            collection.parts += added

    def unpack(self, instruction: dis.Instruction) -> None:
        count, (whole,) = _effect(instruction) + 1, self._pop(1)
        if whole.op is Op.COLLECTION and whole.value == "tuple" and len(whole.parts) == count:
            self._stack += whole.parts[::-1]
        elif whole.op is Op.CONSTANT and type(whole.value) is tuple and len(whole.value) == count:
            self._stack += [Expr(Op.CONSTANT, value) for value in whole.value[::-1]]
        else:
            self._stack += [Expr(Op.FIELD, index, (whole,)) for index in range(count)][::-1]

    def call(self, instruction: dis.Instruction) -> None:
        name, keywords, self._keywords = instruction.opname, self._keywords, ()
        parts = self._pop((instruction.arg or 0) + 2) if name == "CALL" else self._operands(instruction)
        if name.endswith("_KW"):
            keywords, parts = parts[-1].value or (), parts[:-1]
        self._push(Op.CALL, keywords, tuple(part for part in parts if part is not _NULL) or (_UNKNOWN,))
        self._act(Does.CALL, self._top())

    def keywords(self, instruction: dis.Instruction) -> None:
        self._keywords = self._code.co_consts[instruction.arg or 0]

    def function(self, instruction: dis.Instruction) -> None:
        codes = [part for part in self._operands(instruction) if type(part.value) is CodeType]
        self._stack.append(codes[-1] if codes else _UNKNOWN)

    def null(self, _: dis.Instruction) -> None:
        self._stack.append(_NULL)

    def shuffle(self, instruction: dis.Instruction) -> None:
        name, depth = instruction.opname, instruction.arg or 1
        if name == "SWAP":
            deep, *middle, top = self._pop(depth)
            self._stack += [top, *middle, deep]
        elif name in _ROTATIONS:
            *rest, top = self._pop(_ROTATIONS[name])
            self._stack += [top, *rest]
        else:
            self._stack += [self._top(2), self._top()] if name == "DUP_TOP_TWO" else [self._top(depth)]

    def discard(self, _: dis.Instruction) -> None:
        (value,) = self._pop(1)
        if self._actions and (last := self._actions[-1][1]).value is value and last.does is Does.CALL:
            last.discarded = True

    def use(self, instruction: dis.Instruction) -> None:
        name = instruction.opname
        does = Does.ITERATE if name.startswith("GET") else Does.RAISE if name.startswith("RAISE") else Does.RETURN
        self._act(does, self._top())
        if name == "YIELD_VALUE":
            self._pop(1)
            self._stack.append(_UNKNOWN)


_Handler = Callable[[_Decoder, dis.Instruction], None]
_HANDLERS: dict[_Handler, tuple[str, ...]] = {
    _Decoder.constant: ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST"),
    _Decoder.null: ("PUSH_NULL", "LOAD_FAST_AND_CLEAR"),
    _Decoder.attribute: ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR"),
    _Decoder.subscript: ("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR", "BINARY_SLICE", "STORE_SLICE"),
    _Decoder.comparison: ("COMPARE_OP", "IS_OP", "CONTAINS_OP"),
    _Decoder.unary: ("UNARY_NOT", "UNARY_NEGATIVE"),
    _Decoder.add_to_collection: _ADDS_TO_COLLECTION,
    _Decoder.unpack: ("UNPACK_SEQUENCE", "UNPACK_EX"),
    _Decoder.call: ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX"),
    _Decoder.keywords: ("KW_NAMES",),
    _Decoder.function: ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"),
    _Decoder.shuffle: ("SWAP", "COPY", "DUP_TOP", "DUP_TOP_TWO", *_ROTATIONS),
    _Decoder.discard: ("POP_TOP",),
    _Decoder.use: ("GET_ITER", "GET_YIELD_FROM_ITER", "RETURN_VALUE", "YIELD_VALUE", "RAISE_VARARGS"),
}


@functools.cache
def _handler(name: str) -> _Handler:
    first, second, *_ = *name.split("_"), ""
    if listed := next((handler for handler, names in _HANDLERS.items() if name in names), None):
        return listed
    if first in ("LOAD", "STORE", "DELETE") and second in _VARIABLES:
        return _Decoder.variable
    if first in ("BINARY", "INPLACE"):
        return _Decoder.arithmetic
    return _Decoder.build if first == "BUILD" else _Decoder.other


def _effect(instruction: dis.Instruction) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=False)


def _merged(first: list[Expr], second: list[Expr]) -> list[Expr]:
    """The stacks are lined up at their tops."""
    pairs = zip(first[::-1], second[::-1], strict=False)
    return [a if a is b else Expr(Op.EITHER, None, (a, b)) for a, b in pairs][::-1]
