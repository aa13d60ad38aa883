"""Memory that explodes inside one statement, under a small limit."""

import os
import resource
import signal
import subprocess
import sys

import pytest
from launcher.support import entries, findings, records, run, start, write

pytestmark = pytest.mark.slow

MIB = 1 << 20
# One call that fills about 400 MB while it holds the GIL, and goes on holding it for a while.
HOLDS_GIL = "list(itertools.chain(range(10_000_000), filter(None, itertools.repeat(0, 400_000_000))))"


def limit(folder, size, preset="warn"):
    write(folder, f"defaults: [{preset}, _self_]\nmemory_limit: {size}", "policy.yaml")
    return "--policy", "policy.yaml", "--log-dir", "logs"


def killed(folder):
    (entry,) = [entry for path in records(folder) for entry in entries(path, "killed")]
    return entry


def test_iterating_a_tensor_is_named_and_stopped_under_abort(tmp_path):
    write(tmp_path, "import torch\nfor item in torch.rand(3_000_000):\n    print('began')\n    break")
    result = run(tmp_path, *limit(tmp_path, "900MiB", "abort"), "train.py")
    assert (result.returncode, result.stdout) == (-signal.SIGKILL, "")
    assert "train.py:2   for item in torch.rand(3_000_000):" in result.stderr
    assert "passed memory_limit (900 MiB)" in result.stderr
    assert "no checkpoint was saved" in result.stderr
    assert "no checkpoint was saved" in entries(records(tmp_path)[0], "action")[-1]["result"]
    assert not findings(records(tmp_path)[0])  # one statement is no leak per step
    entry = killed(tmp_path)
    assert (entry["signal"], entry["location"]["line"], entry["limit"]) == (9, 2, 900 * MIB)
    assert entry["used"] >= entry["limit"]
    report = subprocess.run([sys.executable, "-m", "leakcb", "report", "logs"], cwd=tmp_path, capture_output=True)
    assert b"train.py:2" in report.stdout


@pytest.mark.parametrize("preset", ["warn", "snapshot"])
def test_other_policies_name_the_line_and_let_the_run_go_on(tmp_path, preset):
    write(
        tmp_path,
        f"""
        import faulthandler, itertools, signal
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        faulthandler.dump_traceback_later(500)
        rows = {HOLDS_GIL}
        print(len(rows))
        """,
        "träin.py",
    )
    result = run(tmp_path, *limit(tmp_path, "200MiB", preset), "träin.py")
    assert (result.returncode, result.stdout) == (0, "10000000\n")
    assert result.stderr.count("träin.py:5   rows = list(") == 1
    assert "most recent call" not in result.stderr


def test_a_script_that_handles_the_dump_signal_is_not_sent_it(tmp_path):
    source = f"""
        import itertools, signal, time
        signal.signal(signal.SIGURG, lambda *_: print("disturbed"))
        time.sleep(1.5)
        rows = {HOLDS_GIL}
    """
    write(tmp_path, source)
    result = run(tmp_path, *limit(tmp_path, "200MiB"), "train.py")
    assert (result.returncode, result.stdout) == (0, "")
    assert "host memory is at" in result.stderr


@pytest.mark.parametrize("kind", ["threading.Thread", "multiprocessing.get_context('fork').Process"])
def test_the_line_is_found_in_a_thread_or_a_worker(tmp_path, kind):
    source = f"""
        import itertools, multiprocessing, threading
        def load():
            return {HOLDS_GIL}
        helper = {kind}(target=load)
        helper.start()
        helper.join()
    """
    write(tmp_path, source)
    assert run(tmp_path, *limit(tmp_path, "200MiB", "abort"), "train.py").returncode != 0
    assert killed(tmp_path)["location"]["line"] == 3


def test_a_real_limit_is_found(tmp_path):
    write(tmp_path, "import time\nrows = []\nwhile True: rows.append(b'x' * 2**20); time.sleep(0.005)")
    result = run(tmp_path, "train.py", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (500 * MIB,) * 2))
    assert result.returncode == 1
    assert result.stderr.index("train.py:3   while True") < result.stderr.index("MemoryError")


def test_a_kill_adds_to_the_record_of_a_run_and_prints_its_findings(tmp_path):
    source = f"""
        import glob, itertools, os, time, torch
        model = torch.nn.Linear(256, 256)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        for step in range(150):
            model.register_forward_hook(lambda *_, kept=torch.ones(65536): None)
            model(torch.ones(256)).sum().backward()
            optimizer.step()
        while '"finding"' not in "".join(open(path).read() for path in glob.glob("logs/rank0/record.jsonl")):
            time.sleep(0.1)
            optimizer.step()
        with open("logs/rank0/record.jsonl", "a") as record:
            record.write('{{"type":"sam')
        used = int(open("/proc/self/statm").read().split()[1]) * 4096
        print(os.getpid(), flush=True)
        rows = [b"x" * (1000 * 2**20 - used), {HOLDS_GIL}, input()]
    """
    write(tmp_path, source)
    with start(tmp_path, *limit(tmp_path, "1GiB"), "train.py") as process:
        script = int(process.stdout.readline())
        assert "train.py:15" in next(line for line in process.stderr if "Running" in line)
        os.kill(script, signal.SIGKILL)  # as the kernel would
        told = process.stderr.read()
    assert process.returncode == -signal.SIGKILL
    assert "killed by SIGKILL" in told
    assert "train.py:15" in told
    assert "_forward_hooks" in told
    assert len(records(tmp_path)) == 1
    assert killed(tmp_path)["step"] > 0


def test_a_kill_far_from_the_limit_blames_no_line(tmp_path):
    write(tmp_path, "import os, time\ntime.sleep(0.5)\nos.kill(os.getpid(), 15)")
    for _ in range(2):
        assert run(tmp_path, "--log-dir", "logs", "train.py").returncode == -signal.SIGTERM
    assert [path.parent.name for path in records(tmp_path)] == ["rank0", "rank0-attempt2"]
    (entry,) = entries(records(tmp_path)[1], "killed")
    assert (entry["signal"], entry["location"]) == (15, None)


def test_a_monitor_that_is_saving_its_checkpoint_is_not_killed(tmp_path):
    source = """
        import time, torch, leakcb
        def save():
            used = [int(n) * 4096 for n in open("/proc/self/statm").read().split()]
            copy = b"x" * (1100 * 2**20 - used[1] + used[2])
            time.sleep(1)
            print("saved")
        model = torch.nn.Linear(2, 2)
        monitor = leakcb.LeakMonitor("abort", checkpoint=save)
        for step in range(400):
            model.register_forward_hook(lambda *_, kept=torch.ones(65536): None)
            monitor.step()
    """
    write(tmp_path, source)
    result = run(tmp_path, *limit(tmp_path, "1GiB", "abort"), "train.py")
    assert (result.returncode, result.stdout) == (1, "saved\n")
    assert "LeakError" in result.stderr


def test_a_thread_that_ends_with_no_memory_left_does_not_abort_the_process(tmp_path):
    # A thread that wakes during shutdown is ended there and then, as the launcher's can be.
    source = """
        import _thread, resource, time
        def wake():
            while True: time.sleep(0.0001)
        class Slow:
            def __del__(self, sleep=time.sleep): sleep(0.2)
        _thread.start_new_thread(wake, ())
        time.sleep(0.1)
        slow = Slow()
        resource.setrlimit(resource.RLIMIT_AS, (1 << 20,) * 2)
    """
    write(tmp_path, source)
    assert run(tmp_path, "train.py").returncode == 0
