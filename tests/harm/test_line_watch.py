"""The line watch finds its line, and changes neither lifetimes nor what torch.compile does."""

import collections
import sys
import threading
import weakref

import pytest
from runs import script

from leakcb import census
from leakcb.code.line_watch import Length, LineWatch


class Value:
    """An object whose end can be seen."""


@pytest.fixture
def watch():
    watches = []

    def start(**measures):
        watches.append(LineWatch(measures))
        return watches[-1]

    yield start
    for each in watches:
        each.stop()


def test_it_finds_the_line_in_a_closure_after_a_call_returns(watch):
    kept = []

    def make():
        return Value()

    def step():
        kept.append(make())

    watching = watch(kept=Length(kept, len))
    step()
    step()
    watching.stop()
    assert watching.rose_on("kept") == (__file__, step.__code__.co_firstlineno + 1)


def test_del_frees_at_once_after_an_inspection_and_during_a_watch(watch):
    value = Value()
    reference = weakref.ref(value)
    census()
    watching = watch(nothing=lambda: 0)
    del value
    assert reference() is None
    assert watching.active


@pytest.mark.parametrize("kind", [list, collections.deque, set, dict.fromkeys])
def test_a_watched_container_is_freed_when_the_user_drops_it(watch, kind):
    container = kind([Value()])
    reference = weakref.ref(next(iter(container)))
    watching = watch(one=Length(container, len), other=Length(container, len))
    del container
    assert reference() is None
    assert watching.active


def test_it_ends_when_another_tracer_is_put_in_and_taken_out(watch):
    watching = watch(nothing=lambda: 0)
    previous = sys.gettrace()
    sys.settrace(lambda *_: None)
    sys.settrace(previous)
    (lambda: None)()
    assert sys.gettrace() is None
    assert watching.active == (sys.version_info >= (3, 12))


def test_a_measure_that_fails_ends_the_watch_quietly(watch):
    values = [0]
    watching = watch(failing=values.pop)
    assert not watching.active
    assert sys.gettrace() is None


def test_watches_in_two_threads_each_find_their_own_line(watch):
    barrier, lines = threading.Barrier(2), []

    def work():
        kept = []
        watching = watch(kept=Length(kept, len))
        barrier.wait()
        kept.append(0)
        barrier.wait()
        watching.stop()
        lines.append(watching.rose_on("kept"))

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert lines == [(__file__, work.__code__.co_firstlineno + 4)] * 2


def test_the_first_compiled_call_may_come_during_a_watch(tmp_path):
    output = script(
        "import warnings, torch\n"
        "from leakcb.code import line_watch\n"
        "@torch.compile(backend='eager')\n"
        "def evaluate(x):\n"
        "    y = x.sin()\n"
        "    print(end='')\n"
        "    return y.cos()\n"
        "assert line_watch.possible()\n"
        "watch = line_watch.LineWatch({'nothing': lambda: 0})\n"
        "assert watch.active\n"
        "evaluate(torch.ones(8))\n"
        "counters = torch._dynamo.utils.counters\n"
        "print(counters['frames']['total'], len(counters['graph_break']), watch.active)\n",
        tmp_path,
    )
    assert output == "2 1 True\n"


def test_a_sweep_in_three_threads_with_a_monitor_for_each_trial_finishes(tmp_path):
    output = script(
        "import sys, torch, leakcb\n"
        "from concurrent.futures import ThreadPoolExecutor\n"
        "def trial(index):\n"
        "    history, tokens = [], 0\n"
        "    with leakcb.LeakMonitor(log_dir=f'logs{index}') as monitor:\n"
        "        for _ in monitor.watch(range(60)):\n"
        "            for word in range(500):\n"
        "                tokens += word % 2\n"
        "            history.append(torch.ones(256, 64))\n"
        "    return len(history), tokens\n"
        "sys.setswitchinterval(1e-4)\n"
        "with ThreadPoolExecutor(3) as pool:\n"
        "    print(set(pool.map(trial, range(9))))\n",
        tmp_path,
    )
    assert output.endswith("{(60, 15000)}\n")
