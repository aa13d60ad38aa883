"""Code that only shares a name with what deals with a holder changes neither its verdict nor its line."""

import linecache
import sched
import sys
import threading
from types import ModuleType

import pytest
from runs import block

from leakcb import LeakError, assert_no_leak


def leak_of(step):
    with pytest.raises(LeakError) as caught:
        assert_no_leak(step, steps=40)
    (finding,) = caught.value.findings
    return finding


class Outbox:
    def __init__(self):
        self.letters = []

    def dispatch(self):
        if len(self.letters) >= 1000:
            self.letters.clear()


class Tray:
    def __init__(self):
        self.papers = []

    def tidy(self):
        if len(self.papers) >= 1000:
            self.papers.clear()


def test_a_variable_is_not_the_method_that_clears():
    outbox = Outbox()

    def step(dispatch=str):
        outbox.letters.append(block())
        dispatch(1)

    assert leak_of(step).holder.startswith("outbox.letters[*]")


def test_a_string_is_not_a_librarys_method_that_clears():
    scheduler = sched.scheduler()

    def step():
        scheduler.enter(1000, 0, print, (block(),))
        len("run")

    assert leak_of(step).holder.startswith("scheduler._queue[*]")


def test_a_method_that_is_handed_to_a_library_still_clears():
    tray = Tray()

    def step():
        tray.papers.append(block())
        thread = threading.Thread(target=tray.tidy)
        thread.start()
        thread.join()

    assert_no_leak(step, steps=40)
    assert len(tray.papers) == 40


def test_a_hint_is_in_the_code_at_work_and_not_in_a_module_that_is_only_imported(tmp_path, monkeypatch):
    attrs = pytest.importorskip("attrs")
    idle = ModuleType("idle")
    idle.__file__ = str(tmp_path / "idle.py")
    (tmp_path / "idle.py").write_text("def build(texts):\n    for text in texts:\n        exec(text)\n")
    monkeypatch.setitem(sys.modules, "idle", idle)
    numbers = iter(range(100))

    def step():
        attrs.make_class(f"Kind{next(numbers)}", [f"{'field' * 100}{index}" for index in range(8)])

    try:
        assert "make_class(" in leak_of(step).location.source
    finally:
        linecache.clearcache()
