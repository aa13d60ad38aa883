"""Whether a stopped function still needs a variable. Calling one unused that is not would be advice that breaks it."""

import pytest
from code_reading.stopping import failing_line, stopped_in_function, stopped_in_script

from leakcb.code import result_use
from leakcb.code.attribute_use import AttributeUse
from leakcb.code.liveness import Need, StoppedProgram
from leakcb.support import shell
from leakcb.support.frames import Call

# A function that spelled it would be taken to read it through `getattr`.
ATTRIBUTE = "wide_table"


@pytest.mark.parametrize(
    ("code", "need"),
    [
        ("use(x)\nfail()", Need.NEVER),
        ("fail(x)", Need.NOW),
        ("fail()\nuse(x)", Need.NOW),
        ("for _ in y:\n  use(x)\n  fail()", Need.NOW),
        ("for _ in y:\n  x = fail()\n  use(x)", Need.NEVER),
        ("for _ in y:\n  fail()\n  x = 1\n  use(x)", Need.NEVER),
        ("for _ in y:\n  fail()\n  if z:\n    x = 1\n  use(x)", Need.NOW),
        ("for _ in y:\n  x += fail()", Need.NOW),
        ("for _ in y:\n  fail()\nuse(x)", Need.LATER),
        ("for _ in y:\n  x = 1\n  fail()\nuse(x)", Need.LATER),
        ("for _ in x:\n  fail()", Need.NOW),
        ("while x:\n  fail()", Need.NOW),
        ("def later():\n  return x\nfail()", Need.NOW),
        ("def other(x):\n  return x\nfail()", Need.NEVER),
        ("try:\n  fail()\nfinally:\n  use(x)", Need.NOW),
        ("fail()\nuse(locals())", Need.NOW),
        ("fail()\nmodel.eval()", Need.NEVER),
        ("use(x,\n  fail())", Need.NOW),
        ("x = use(\n  fail(),\n  x)", Need.NOW),
        ("with x:\n  fail()", Need.NOW),
        ("for _ in y:\n  with z:\n    x = fail()\n  use(x)", Need.NEVER),
        ("[x for _ in y]\nfail()", Need.NEVER),
        ("fail()\n[x for _ in y]", Need.NOW),
        ("fail()\n[x for x in y]\nuse(x)", Need.NOW),
        ("fail()\ntry:\n  x = z()\nexcept E:\n  use(x)", Need.NOW),
        ("fail()\nx = 1; use(x)", Need.NEVER),
        ("fail()\ndel x", Need.NEVER),
    ],
)
@pytest.mark.parametrize("stop", [stopped_in_function, stopped_in_script])
def test_need(stop, code, need):
    program, call = stop(code)
    assert program.stopped(call).need("x") is need


def test_the_rest_of_a_notebooks_cell_counts(tmp_path, monkeypatch):
    file = tmp_path / "cell.py"
    file.write_text("fail()\nuse(x).backward()\n")
    monkeypatch.setattr(shell, "cell_number", lambda _: 1)
    # IPython compiles and runs one statement at a time.
    call = Call(compile("fail()", str(file), "exec"), failing_line(file.read_text()), {}, [])
    program = StoppedProgram([call])
    assert (program.stopped(call).need("x"), program.stopped(call).need("y")) == (Need.NOW, Need.NEVER)
    assert program.reaches_backward(call, this_round=False) is True


def test_a_function_that_is_too_long_to_read_may_need_anything():
    program, call = stopped_in_function("fail()\n" + "if y: z()\n" * 600)
    assert program.stopped(call).need("x") is Need.NOW
    assert program.reaches_backward(call, this_round=False) is None


@pytest.mark.parametrize(
    ("code", "this_round", "later"),
    [
        ("for _ in y:\n  fail()\n  z.backward()", True, True),
        ("for _ in y:\n  fail()\n  leakcb.chunked_backward(z)", True, True),
        ("for _ in y:\n  fail()\n  update(z)", True, True),
        ("for _ in y:\n  fail()\nz.backward()", False, True),
        ("for _ in y:\n  z.backward()\n  fail()", False, False),
        ("for _ in y:\n  if y:\n    fail()\n  else:\n    z.backward()", False, False),
        ("fail()\nuse(z.grad)", False, False),
    ],
)
def test_whether_a_backward_comes(code, this_round, later):
    program, call = stopped_in_function(code, "def update(z): descend(z)\ndef descend(z): z.backward()")
    assert program.reaches_backward(call, this_round=True) is this_round
    assert program.reaches_backward(call, this_round=False) is later


@pytest.mark.parametrize(
    ("uses", "is_cut_off"),
    [
        ("total += out.sum().item()", True),
        ("best = out.mean()\nlog(float(best), best > 0)", True),
        ("log(out.item())\nout.backward()", False),
        ("log(out.float())", False),
        ("self.kept = out", False),
        ("log(out.item(), [out for _ in y])", False),
        ("return out", False),
        ("pass", False),
    ],
)
def test_whether_a_result_is_cut_off_from_its_graph(uses, is_cut_off):
    program, call = stopped_in_function(f"out = x.fail()\n{uses}", x=pytest)
    assert result_use.is_result_cut_off(program.stopped(call), pytest.fail) is is_cut_off
    program, call = stopped_in_function(f"out = x()\nfail()\n{uses}")
    assert result_use.is_variable_cut_off(program.stopped(call), "out") is is_cut_off


@pytest.mark.parametrize(
    ("code", "beside", "need"),
    [
        ("for _ in y:\n  fail()", "", Need.NEVER),
        ("for _ in y:\n  fail()\nuse(x.wide_table)", "", Need.LATER),
        ("for _ in y:\n  fail()\nsave(x)", "def save(x): x.wide_table", Need.LATER),
        ("for _ in y:\n  fail()\n  save(x)", "def save(x): x.wide_table", Need.NOW),
        ("for _ in y:\n  fail()\n  getattr(x, 'wide_table')", "", Need.NOW),
        ("for _ in y:\n  fail()", "HOOKS = {'end': lambda x: x.wide_table}", Need.NOW),
        ("for _ in y:\n  fail()", "@lambda f: lambda: f()\ndef hook(x): x.wide_table", Need.NOW),
    ],
)
def test_when_an_attribute_is_needed(code, beside, need):
    program, call = stopped_in_function(code, f"class Model:\n  def __init__(self): self.wide_table = 1\n{beside}")
    assert AttributeUse(program, [call], lambda _: False).need(ATTRIBUTE) is need


@pytest.mark.parametrize(
    ("code", "lengthened", "builds_collection"),
    [
        ("self.all = torch.cat(\n  [self.all, fail()])", "all", False),
        ("z = torch.cat([fail() for _ in x])", "", True),
        ("for _ in [z for z in x]:\n  fail()", "", False),
    ],
)
def test_what_the_running_statement_makes(code, lengthened, builds_collection):
    program, call = stopped_in_function(code)
    stopped = program.stopped(call)
    assert (stopped.lengthened, stopped.builds_collection) == (lengthened, builds_collection)
