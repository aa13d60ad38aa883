"""Bytecode that the decoder does not know is not read. The user is told once, and what is unknown is no leak."""

import dis

import pytest
import torch
from code_reading.stopping import stopped_in_function
from code_reading.test_bounds import findings_of
from runs import block

from leakcb.code import code_ahead
from leakcb.code.bytecode import decoding, instructions
from leakcb.code.liveness import Need
from leakcb.heap import vocabulary
from leakcb.support import versions

# The interpreter uses these, and the compiler never emits them.
INTERNAL = {"CACHE", "RESERVED", "INTERPRETER_EXIT", "EXIT_INIT_CHECK", "ENTER_EXECUTOR"}


@pytest.fixture(params=["version", "instruction"])
def unknown(request, monkeypatch):
    if request.param == "version":
        monkeypatch.setattr(versions, "KNOWN_PYTHONS", ())
    else:
        monkeypatch.delitem(instructions.METHODS, "POP_TOP")
    caches = (instructions._tell, decoding._decode, code_ahead._reads_from, vocabulary._is_used_as_a_name)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_every_instruction_of_this_python_is_known():
    names = {name for name, opcode in dis.opmap.items() if opcode < 256 and not name.startswith("INSTRUMENTED")}
    assert names - INTERNAL <= instructions.METHODS.keys()
    assert all(hasattr(decoding._Decoder, method) for method in instructions.METHODS.values())


def findings_of_a_list(tmp_path):
    kept = []

    def step(*_):
        kept.append(block())

    return findings_of(step, tmp_path, epochs=5, steps=20)


def test_the_list_is_a_leak_on_a_known_python(tmp_path, caplog):
    _, (finding,) = findings_of_a_list(tmp_path)
    assert finding.status == "leak"
    assert "bytecode" not in caplog.text


def test_a_growing_list_is_named_and_not_called_a_leak(unknown, tmp_path, caplog):
    statuses, (finding,) = findings_of_a_list(tmp_path)
    assert statuses == {"growing"}
    assert finding.holder.startswith("kept[*]")
    assert finding.location.source == "kept.append(block())"
    assert "does not know this Python's bytecode" in finding.explanation
    assert caplog.text.count("does not know the bytecode of Python") == 1


def test_what_is_always_a_bug_is_still_a_leak(unknown, tmp_path):
    model = torch.nn.Linear(2, 2)

    def step(*_):
        model.register_forward_hook(lambda *_, kept=block(): None)  # noqa: B008

    _, (finding,) = findings_of(step, tmp_path, epochs=5, steps=20)
    assert (finding.status, finding.cause) == ("leak", "hook_accumulation")


def test_no_variable_is_called_unused(unknown):
    program, call = stopped_in_function("use(x)\nfail()")
    assert program.stopped(call).need("x") is Need.NOW
    assert program.reaches_backward(call, this_round=False) is None


def test_a_loop_may_use_any_name_of_its_function(unknown):
    namespace = {"ahead": code_ahead.ahead}
    exec(compile("import gc\nif not ahead: gc.collect()\nfound = ahead()", "job.py", "exec"), namespace)
    assert "gc.collect" in namespace["found"].repeated


def test_a_tensor_that_is_joined_to_is_still_told(unknown, tmp_path):
    state = {"rows": block()}

    def step(*_):
        state["rows"] = torch.cat([state["rows"], block()])

    assert [each.status for each in findings_of(step, tmp_path, epochs=5, steps=20)[1]] == ["growing"]
