"""Whether a stopped function still needs a variable. Calling one unused that is not would be advice that breaks it."""

import textwrap

import pytest

from leakcb.code.liveness import Need, Stopped
from leakcb.code.source import Sources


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
    ],
)
def test_need(tmp_path, code, need):
    file, text = tmp_path / "job.py", f"def run(x):\n{textwrap.indent(code, '  ')}\n"
    file.write_text(text)
    space = {}
    exec(compile(text, str(file), "exec"), space)
    line = next(number for number, each in enumerate(text.splitlines(), 1) if "fail(" in each)
    assert Stopped(space["run"].__code__, line, Sources([str(file)])).need("x") is need
