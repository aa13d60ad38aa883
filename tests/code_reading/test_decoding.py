"""Code that the versions of Python compile differently must decode alike."""

from leakcb.code.bytecode.decoding import decode
from leakcb.code.bytecode.routine import Does, Op


def routine_of(text):
    return decode(compile(text, "job.py", "exec"))


def test_constant_slices_are_slices():
    (store,) = routine_of("cache = cache[:, -8:]").doing(Does.STORE)
    slices = [node for node in store.value.walk() if node.op is Op.SLICE]
    assert {tuple(edge.value for edge in each.parts) for each in slices} == {(None, None), (-8, None)}


def test_only_loop_statements_are_loops():
    routine = routine_of("for a in b:\n  c = [d for d in a]\n  e = any(f for f in a)")
    assert len(routine.loops) == 1
    assert not routine.doing(Does.TEST)


def test_entering_a_context_gives_an_unknown_value():
    (store,) = routine_of("with kept as entered: pass").doing(Does.STORE)
    assert not store.value.names()
