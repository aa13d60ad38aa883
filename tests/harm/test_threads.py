"""The job meets no thread of leakcb's, and its main thread does not run beside an inspection."""

import logging
import signal
import threading
import time
import weakref

import numpy as np
import pytest
from runs import block

from leakcb import LeakMonitor
from leakcb.support import console, main_thread, threads


def test_a_thread_that_has_logged_is_not_listed(caplog):
    def work():
        console.warn("a message")
        listed.append(set(threading.enumerate()))
        logging.getLogger("a library").warning("another")
        listed.append(set(threading.enumerate()))
        done.set()

    before, listed, done = set(threading.enumerate()), [], threading.Event()
    threads.start(work)
    done.wait()
    assert len(caplog.messages) == 2
    assert [each - before for each in listed] == [set(), set()]


@pytest.mark.parametrize("pause", [int, lambda: time.sleep(0.001)], ids=["busy", "sleeping"])
def test_the_main_thread_stands_still_while_it_is_held(pause):
    def hold():
        for _ in range(30):
            with main_thread.held():
                before = count
                time.sleep(0.003)
                moved.append(count - before)

    count, moved, holder = 0, [], threading.Thread(target=hold)
    holder.start()
    while holder.is_alive():
        pause()
        count += 1
    assert moved == [0] * 30


def test_a_signal_handlers_error_reaches_a_main_thread_that_is_held():
    def hold():
        with main_thread.held():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            caught.wait()

    def preempt(*_):
        raise InterruptedError

    caught, holder = threading.Event(), threading.Thread(target=hold)
    previous = signal.signal(signal.SIGUSR1, preempt)
    try:
        with pytest.raises(InterruptedError):
            holder.start()
            while True:
                pass
    finally:
        signal.signal(signal.SIGUSR1, previous)
        caught.set()
        holder.join()


def test_a_monitor_in_another_thread_keeps_none_of_the_main_threads_objects(tmp_path):
    def serve():
        with LeakMonitor("snapshot", log_dir=tmp_path) as monitor:
            for _ in range(200):
                kept.append(block())
                monitor.step()
        findings.extend(monitor.findings)

    kept, findings, server = [], [], threading.Thread(target=serve)
    rows, size = np.zeros(1), 0
    server.start()
    try:
        while server.is_alive():
            rows.resize((size := size % 500 + 1), refcheck=True)
            item = set()
            alive = weakref.ref(item)
            time.sleep(0.0005)
            del item
            assert alive() is None
    finally:
        server.join()
    assert [each.status for each in findings] == ["leak"]
