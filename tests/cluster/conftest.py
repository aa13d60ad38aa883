"""Every scenario runs in real processes of its own, on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from leakcb.support.internal_errors import LOG_VARIABLE

HERE = Path(__file__).parent
# Only a hang takes this long.
PATIENCE_SECONDS = 240
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")])),
    "PYTHONUNBUFFERED": "1",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
}
collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@dataclass
class Outcome:
    code: int
    output: str
    returned: str = ""

    @property
    def value(self):
        assert self.code == 0, self.output
        return json.loads(self.returned)

    @property
    def warnings(self):
        """About faults."""
        return [line for line in self.output.splitlines() if line.endswith("The run goes on.")]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.fixture(scope="session")
def zygote():
    command = [sys.executable, HERE / "zygote.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env={**os.environ, **ENVIRONMENT}, text=True, **pipes) as process:

        def ask(message):
            print(json.dumps(message), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask
        process.kill()  # a child that some test has forked may still hold its input open


class Launcher:
    """Runs a test module's function in fresh processes, in the test's folder."""

    def __init__(self, ask, folder):
        self._ask, self._folder = ask, folder
        self.running = {}
        self._count = 0

    def __call__(self, function, *arguments):
        return self.wait(self.start(function, *arguments))

    def ranks(self, count, function, *arguments):
        return [self.wait(pid) for pid in self.start_ranks(count, function, *arguments)]

    def start_ranks(self, count, function, *arguments):
        shared = {"MASTER_PORT": free_port(), "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        return [self.start(function, *arguments, **shared, RANK=str(n), LOCAL_RANK=str(n)) for n in range(count)]

    def start(self, function, *arguments, **environment):
        self._count += 1
        job = {
            "name": f"process{self._count}",
            "folder": str(self._folder),
            "module": f"cluster.{function.__module__.rpartition('.')[2]}",
            "function": function.__name__,
            "arguments": arguments,
            "environment": {LOG_VARIABLE: os.environ[LOG_VARIABLE], **environment},
        }
        self.running[pid := self._ask(job)] = self._folder / job["name"]
        return pid

    def wait(self, pid):
        deadline, stem = time.monotonic() + PATIENCE_SECONDS, self.running[pid]
        while (code := self._ask({"wait": pid})) is None:
            assert time.monotonic() < deadline, f"it hangs, after:\n{stem.with_suffix('.out').read_text()}"
            time.sleep(0.02)
        del self.running[pid]
        return Outcome(code, stem.with_suffix(".out").read_text(), stem.with_suffix(".json").read_text())

    def kill(self, pid):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        return self.wait(pid)


@pytest.fixture
def launch(zygote, tmp_path):
    launcher = Launcher(zygote, tmp_path)
    yield launcher
    for pid in list(launcher.running):
        launcher.kill(pid)


@pytest.fixture
def python(tmp_path):
    """Runs a new interpreter, for what a fork would not show: launchers, and the real exit."""

    def run(*arguments, ranks=0):
        port = free_port()
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
        command = [sys.executable, *([*torchrun, f"--master-port={port}"] if ranks else []), *arguments]
        with (tmp_path / "python.out").open("w+") as output:
            environment = {**os.environ, **ENVIRONMENT, "MASTER_PORT": port}
            process = psutil.Popen(command, cwd=tmp_path, env=environment, stdout=output, stderr=output)
            try:
                code = process.wait(PATIENCE_SECONDS)
            except BaseException:
                for each in [*process.children(recursive=True), process]:
                    each.kill()
                raise
            return Outcome(int(code), (tmp_path / "python.out").read_text())

    return run
