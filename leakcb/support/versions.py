"""The versions of Python whose bytecode leakcb can read. `code/bytecode/instructions.py` says how to add one."""

import sys

KNOWN_PYTHONS = ((3, 10), (3, 11), (3, 12), (3, 13), (3, 14))


def knows_bytecode() -> bool:
    return sys.implementation.name == "cpython" and sys.version_info[:2] in KNOWN_PYTHONS
