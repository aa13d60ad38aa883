"""What a signal handler raises reaches the user's code, wherever inside leakcb it was raised."""

import functools
import logging
import signal
import types

import pytest
from runs import python, script

from leakcb.code import source
from leakcb.support import console, signals, torch_private
from leakcb.support.internal_errors import InternalErrors


class Preempted(RuntimeError):
    """Of a kind that leakcb catches from torch, as is the error about a dead DataLoader worker."""


def function(number, frame):
    raise Preempted


def with_context(context, number, frame):
    raise Preempted


class Handler:
    """Handlers that discard their arguments."""

    def method(self, number, frame):
        number = frame = "discarded"
        raise Preempted(number, frame)

    __call__ = method


def once(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise Preempted


def once_without_arguments(number, frame):
    del number, frame
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise Preempted


def once_walking_the_stack(number, frame):
    signal.signal(number, signal.SIG_IGN)
    while frame:
        frame = frame.f_back
    raise Preempted


@pytest.fixture
def install():
    previous = signal.getsignal(signal.SIGUSR1)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)


def interrupt(*_):
    signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize(
    "handler",
    [
        function,
        Handler(),
        Handler().method,
        functools.partial(with_context, "context"),
        functools.partial(Handler.method, Handler()),
        once,
        once_without_arguments,
        once_walking_the_stack,
    ],
)
def test_the_error_of_any_handler_is_not_contained(install, handler):
    install(handler)
    with pytest.raises(Preempted), InternalErrors().contained("sampling"):
        interrupt()


def test_other_errors_are_still_caught(install):
    def fail(number, name):
        raise Preempted

    install(function)
    with signals.suppress(RuntimeError):
        fail(15, None)
    with pytest.raises(Preempted), signals.suppress(OSError):
        fail(15, None)


def test_a_private_torch_call_passes_it_on(install):
    install(function)
    assert torch_private.tensor_use_count(object()) is None
    with pytest.raises(Preempted):
        torch_private.tensor_use_count(types.SimpleNamespace(_use_count=interrupt))


def test_the_console_passes_it_on(install, monkeypatch):
    install(function)
    handler = logging.Handler()
    handler.emit = interrupt
    monkeypatch.setattr(console.LOG, "handlers", [handler])
    with pytest.raises(Preempted):
        console.warn("a message")


def test_parsing_passes_it_on(install, monkeypatch):
    install(lambda *_: int("not a number"))
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="not a number"):
        patch.setattr(source.ast, "parse", interrupt)
        source.parse("")


def test_the_launchers_hooks_pass_it_on(tmp_path):
    (tmp_path / "train.py").write_text(
        "import signal, torch\n"
        "from leakcb.launcher.inside.loops import Loops\n"
        "def preempt(number, frame):\n"
        "    raise InterruptedError\n"
        "signal.signal(signal.SIGTERM, preempt)\n"
        "Loops._stepped = lambda *_: signal.raise_signal(signal.SIGTERM)\n"
        "try:\n"
        "    torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1).step()\n"
        "except InterruptedError:\n"
        "    print('caught')\n"
    )
    code, output = python("-m", "leakcb", "run", "train.py", cwd=tmp_path)
    assert code == 0 and "caught" in output and "failed" not in output, output


def test_a_stream_has_no_handler_and_dies_of_sigterm_inside_a_call(tmp_path):
    job = """
import ctypes, os, signal, time, leakcb
if (pid := os.fork()) == 0:
    before = [signal.getsignal(number) for number in signal.valid_signals()]
    monitor = leakcb.LeakMonitor()
    for _ in range(5):
        monitor.step("predict")
    if before != [signal.getsignal(number) for number in signal.valid_signals()]:
        os._exit(1)
    ctypes.PyDLL(None).system(f"kill {os.getpid()}; sleep 1".encode())
    os._exit(2)
print("exit code", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""
    assert "exit code -15" in script(job, tmp_path)


def test_a_signal_that_the_job_blocks_does_not_reach_it_through_a_thread_of_leakcbs(tmp_path):
    job = """
import os, signal, threading, time
from leakcb.support import threads
began = threading.Event()
threads.start(lambda: (began.set(), time.sleep(300)))
began.wait()
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
os.kill(os.getpid(), signal.SIGTERM)
print("waited for", signal.sigwait({signal.SIGTERM}).name)
"""
    assert "waited for SIGTERM" in script(job, tmp_path)
