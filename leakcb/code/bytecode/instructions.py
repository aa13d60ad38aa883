"""The versions of Python and the instructions that the decoder knows. It refuses any others.

To add a version, put it in `support/versions.py` and its new instructions in the table, and run tests/code_reading.
"""

from __future__ import annotations

import functools
import platform

from leakcb.code.effort import UnreadCodeError
from leakcb.support import console, versions

# By the name of the decoder's method for them. A conditional jump has no method, and is listed under `move`.
_INSTRUCTIONS = {
    "constant": "LOAD_CONST LOAD_SMALL_INT RETURN_CONST",
    "null": "PUSH_NULL",
    "put_aside": "LOAD_FAST_AND_CLEAR",
    "variable": """
        LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_DEREF
        LOAD_CLASSDEREF LOAD_GLOBAL LOAD_NAME STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST STORE_DEREF
        STORE_GLOBAL STORE_NAME DELETE_FAST DELETE_DEREF DELETE_GLOBAL DELETE_NAME""",
    "attribute": "LOAD_ATTR LOAD_METHOD LOAD_SUPER_ATTR STORE_ATTR DELETE_ATTR",
    "subscript": "BINARY_SUBSCR STORE_SUBSCR DELETE_SUBSCR BINARY_SLICE STORE_SLICE",
    "arithmetic": """
        BINARY_OP BINARY_ADD BINARY_AND BINARY_FLOOR_DIVIDE BINARY_LSHIFT BINARY_MATRIX_MULTIPLY BINARY_MODULO
        BINARY_MULTIPLY BINARY_OR BINARY_POWER BINARY_RSHIFT BINARY_SUBTRACT BINARY_TRUE_DIVIDE BINARY_XOR INPLACE_ADD
        INPLACE_AND INPLACE_FLOOR_DIVIDE INPLACE_LSHIFT INPLACE_MATRIX_MULTIPLY INPLACE_MODULO INPLACE_MULTIPLY
        INPLACE_OR INPLACE_POWER INPLACE_RSHIFT INPLACE_SUBTRACT INPLACE_TRUE_DIVIDE INPLACE_XOR""",
    "comparison": "COMPARE_OP IS_OP CONTAINS_OP",
    "unary": "UNARY_NOT UNARY_NEGATIVE",
    "build": """
        BUILD_CONST_KEY_MAP BUILD_INTERPOLATION BUILD_LIST BUILD_MAP BUILD_SET BUILD_SLICE BUILD_STRING BUILD_TEMPLATE
        BUILD_TUPLE""",
    "add_to_collection": "LIST_APPEND LIST_EXTEND SET_ADD SET_UPDATE MAP_ADD DICT_UPDATE DICT_MERGE",
    "unpack": "UNPACK_SEQUENCE UNPACK_EX",
    "call": "CALL CALL_KW CALL_METHOD CALL_FUNCTION CALL_FUNCTION_KW CALL_FUNCTION_EX",
    "keywords": "KW_NAMES",
    "function": "MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE",
    "swap": "SWAP",
    "rotate": "ROT_TWO ROT_THREE ROT_FOUR ROT_N",
    "copy": "COPY DUP_TOP DUP_TOP_TWO",
    "discard": "POP_TOP",
    "iterate": "GET_ITER GET_YIELD_FROM_ITER",
    "give_back": "RETURN_VALUE YIELD_VALUE",
    "throw": "RAISE_VARARGS",
    "special_method": "LOAD_SPECIAL",
    "nothing": "PRECALL",
    "move": """
        ASYNC_GEN_WRAP BEFORE_ASYNC_WITH BEFORE_WITH CALL_INTRINSIC_1 CALL_INTRINSIC_2 CHECK_EG_MATCH CHECK_EXC_MATCH
        CLEANUP_THROW CONVERT_VALUE COPY_DICT_WITHOUT_KEYS COPY_FREE_VARS END_ASYNC_FOR END_FOR END_SEND EXTENDED_ARG
        FORMAT_SIMPLE FORMAT_VALUE FORMAT_WITH_SPEC FOR_ITER GEN_START GET_AITER GET_ANEXT GET_AWAITABLE GET_LEN
        IMPORT_FROM IMPORT_NAME IMPORT_STAR JUMP_ABSOLUTE JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD
        JUMP_IF_FALSE_OR_POP JUMP_IF_NOT_EXC_MATCH JUMP_IF_TRUE_OR_POP LIST_TO_TUPLE LOAD_ASSERTION_ERROR
        LOAD_BUILD_CLASS LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_FROM_DICT_OR_DEREF LOAD_FROM_DICT_OR_GLOBALS LOAD_LOCALS
        MAKE_CELL MATCH_CLASS MATCH_KEYS MATCH_MAPPING MATCH_SEQUENCE NOP NOT_TAKEN POP_BLOCK POP_EXCEPT
        POP_ITER POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
        POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
        POP_JUMP_FORWARD_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_JUMP_IF_TRUE
        PREP_RERAISE_STAR PRINT_EXPR PUSH_EXC_INFO RERAISE RESUME RETURN_GENERATOR SEND SETUP_ANNOTATIONS
        SETUP_ASYNC_WITH SETUP_FINALLY SETUP_WITH TO_BOOL UNARY_INVERT UNARY_POSITIVE WITH_EXCEPT_START YIELD_FROM""",
}
METHODS = {name: method for method, names in _INSTRUCTIONS.items() for name in names.split()}


class UnknownBytecodeError(UnreadCodeError):
    """This Python's bytecode may mean something else than the decoder would take it for."""


def require_known_python() -> None:
    if not versions.knows_bytecode():
        raise refusal()


def refusal() -> UnknownBytecodeError:
    """The error to raise. The user is told the first time."""
    _tell()
    return UnknownBytecodeError()


@functools.cache
def _tell() -> None:
    console.warn(
        f"leakcb: this version of leakcb does not know the bytecode of Python {platform.python_version()}, so it cannot"
        " tell what your code does with a variable. Growth is still reported, but is called a leak only where its kind"
        " is always a bug. A newer leakcb may know this Python."
    )
