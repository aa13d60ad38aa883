"""A job that has imported torch behaves as it does under python, and none of its data reaches a file."""

import signal

import pytest
from launcher.support import entries, records, run, write

WITHOUT_STEPS = """
    import logging, os, signal, sys, threading, time, weakref, numpy as np
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    import torch
    logging.basicConfig(filename="said")
    def resize(size):  # From Python 3.14, NumPy resizes only an array that is in a function's variable.
        rows = table.pop()
        rows.resize((size, 256))
        table.append(rows)
    table, results, count = [np.zeros((0, 256))], [], 0
    while "memory is growing" not in open("said").read():
        count += 1
        results.append(torch.ones(50_000))
        resize(count % 500 + 1)
        item = set()
        alive = weakref.ref(item)
        time.sleep(0.01)
        del item
        assert alive() is None
        assert threading.enumerate() == [threading.main_thread()]
    time.sleep(0.3)
    assert threading.enumerate() == [threading.main_thread()]
    assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    os.kill(os.getppid(), signal.SIGTERM)
    print(signal.sigwait({signal.SIGTERM}).name)
"""


def test_a_script_that_is_sampled_by_time_keeps_its_threads_lifetimes_and_signals(tmp_path):
    write(tmp_path, WITHOUT_STEPS)
    result = run(tmp_path, "train.py", env={"OPENBLAS_NUM_THREADS": "1"})
    assert (result.returncode, result.stdout) == (0, "SIGTERM\n"), result.stderr


def test_a_data_set_is_not_asked_for_its_length_and_the_steps_left_are_known(tmp_path):
    source = """
    import torch
    from leakcb.integrations.monitor import PlainLoop
    left, PlainLoop.in_pass = [], lambda _, phase, count_left: left.append(count_left())
    class Rows(torch.utils.data.Dataset):
        calls = 0
        def __getitem__(self, index):
            return index
        def __len__(self):
            Rows.calls += 1
            return 12
    for _ in torch.utils.data.DataLoader(Rows(), batch_size=3):
        pass
    print(Rows.calls, left)
    """
    write(tmp_path, source)
    assert run(tmp_path, "train.py").stdout == "1 [3, 2, 1, 0]\n"


FILLS = """rows = list(itertools.chain("#;", range(10_000_000), filter(None, itertools.repeat(0))))"""


@pytest.mark.parametrize(
    ("rest", "statement"),
    [
        ("  # SECRET", FILLS),
        ("; key = 'SECRET'", FILLS.replace("#;", "***").replace("10_000_000", '"***"') + '; key = "***"'),
    ],
)
def test_no_argument_variable_or_other_source_reaches_the_launchers_files(rest, statement, tmp_path):
    source = f"""
    import itertools, os, sys
    before = "SECRET-before"
    {FILLS}{rest}
    after = "SECRET-after"
    """
    write(tmp_path, source)
    write(tmp_path, "defaults: [abort, _self_]\nmemory_limit: 200MiB", "policy.yaml")
    secrets = {"TOKEN": "SECRET-variable", "RANK": "SECRET-rank"}
    result = run(tmp_path, "--policy", "policy.yaml", "--log-dir", "logs", "train.py", "--key=SECRET", env=secrets)
    assert result.returncode == -signal.SIGKILL
    (killed,) = entries(records(tmp_path)[0], "killed")
    assert (killed["location"]["line"], killed["location"]["source"]) == (3, statement)
    assert not [path for path in (tmp_path / "logs").rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]
