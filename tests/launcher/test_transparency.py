"""The script cannot tell that it was launched. None of these imports torch."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from launcher.support import RUN, records, run, start, write

SELF_PORTRAIT = """
    import json, sys, threading
    spec = __spec__ and __spec__.name
    frameworks = sorted({"torch", "lightning", "transformers"} & set(sys.modules))
    print(json.dumps([sys.argv, __name__, spec, sys.path, input(), threading.active_count(), frameworks]))
    sys.exit(7)
"""
WAITS_FOR_SIGNALS = """
    import os, signal, sys
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGXCPU, signal.SIGRTMIN, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.write(1, f"{signal.Signals(number).name}\\n".encode()))
    print(os.getpid(), flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_the_script_sees_what_it_would_see_without_the_launcher(tmp_path, target):
    write(tmp_path, SELF_PORTRAIT)
    arguments = [*target, "--policy", "x", "-m", "--help", "--", "a b", ""]
    plain = subprocess.run([sys.executable, *arguments], cwd=tmp_path, input="hi", capture_output=True, text=True)
    watched = run(tmp_path, "--policy", "abort", *arguments, input="hi")
    assert (watched.returncode, watched.stderr) == (7, "")
    assert json.loads(watched.stdout) == json.loads(plain.stdout)


def test_a_command_is_followed_into_its_python(tmp_path):
    write(tmp_path, "import sys; print('leakcb.support.switches' in sys.modules)")
    assert run(tmp_path, "sh", "-c", f"'{sys.executable}' train.py").stdout == "True\n"


def test_installing_attaches_nothing():
    code = "import sys; print([name for name in sys.modules if 'leakcb' in name])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_disable_attaches_nothing(tmp_path):
    write(tmp_path, "import os, sys; print('leakcb' in sys.modules, 'LEAKCB_RUN' in os.environ); sys.exit(3)")
    result = run(tmp_path, "train.py", env={"LEAKCB_DISABLE": "1"})
    assert (result.returncode, result.stdout, result.stderr) == (3, "False False\n", "")


def test_another_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    write(tmp_path / "site", "MARK = 5", "sitecustomize.py")
    write(tmp_path, "import sitecustomize; print(sitecustomize.MARK)")
    assert run(tmp_path, "train.py", env={"PYTHONPATH": str(tmp_path / "site")}).stdout == "5\n"


def test_the_launcher_imports_no_torch_even_after_a_kill(tmp_path):
    write(tmp_path, "import os; os.kill(os.getpid(), 9)")
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *RUN[1:], "train.py"], cwd=tmp_path, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "leakcb.report.summary" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--policy", "abrot", "train.py"], "did you mean 'abort'"),
        (["--policy", "missing.yaml", "train.py"], "there is no such file"),
        (["--log-dir", "train.py/logs", "train.py"], "is not a folder"),
        (["trian.py"], "'trian.py' is neither a file"),
        (["-m"], "name what to run"),
        ([], "name what to run"),
    ],
)
def test_bad_input_is_refused_before_the_script_starts(tmp_path, arguments, message):
    write(tmp_path, "print('started')")
    result = run(tmp_path, *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_each_signal_arrives_once_whether_sent_to_the_group_or_to_the_launcher(tmp_path):
    write(tmp_path, WAITS_FOR_SIGNALS)
    with start(tmp_path, "train.py") as process:
        process.stdout.readline()
        for number in (signal.SIGUSR1, signal.SIGXCPU, signal.SIGRTMIN):
            os.kill(process.pid, number)
            assert process.stdout.readline() == f"{number.name}\n"
        (witness,) = [each for each in psutil.Process(process.pid).children() if each.name() == "cat"]
        os.killpg(process.pid, signal.SIGINT)
        assert process.stdout.readline() == "SIGINT\n"
        witness.wait()
        os.kill(process.pid, signal.SIGTERM)
        assert process.stdout.readline() == "SIGTERM\n"
        assert process.communicate()[0] == ""
    assert process.returncode == 0


def test_killing_the_launcher_kills_the_script(tmp_path):
    write(tmp_path, "import os, time; print(os.getpid(), flush=True); time.sleep(300); print('outlived')")
    with start(tmp_path, "train.py") as process:
        process.stdout.readline()
        process.kill()
        assert process.stdout.read() == ""


def test_an_error_is_no_kill(tmp_path):
    write(tmp_path, "raise KeyError('mine')")
    result = run(tmp_path, "train.py")
    assert result.returncode == 1
    assert "leakcb" not in result.stderr.replace(str(tmp_path), "")
    assert not records(tmp_path)


def test_a_run_with_nothing_to_watch_says_so(tmp_path):
    write(tmp_path, "pass")
    result = run(tmp_path, "train.py")
    assert result.returncode == 0
    assert "no verdict" in result.stderr
