"""Every scenario runs in real processes of its own, on loopback."""

import json
import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import forks
import pytest

HERE = Path(__file__).parent
IMPORTED = (*forks.BOTH, ("pytest", "torch.utils.tensorboard", "leakcb.integrations.callback"))
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")])),
    "PYTHONUNBUFFERED": "1",
    "CUDA_VISIBLE_DEVICES": "",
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


class Launcher:
    """Runs a test module's function in processes of its own, in the test's folder."""

    def __init__(self, folder):
        self._folder = folder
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
        result = self._folder / f"process{self._count}.json"
        file = Path(sys.modules[function.__module__].__file__)
        module = f"{file.parent.name}.{file.stem}"
        command = [HERE / "call.py", result, module, function.__name__, json.dumps(arguments)]
        output = result.with_suffix(".out")
        process = forks.Process(IMPORTED, command, self._folder, output, {**ENVIRONMENT, **environment})
        self.running[process.pid] = process, result
        return process.pid

    def wait(self, pid):
        process, result = self.running[pid]
        code = process.wait()
        del self.running[pid]
        return Outcome(code, process.output, result.read_text() if result.exists() else "")

    def kill(self, pid):
        self.running[pid][0].kill()
        return self.wait(pid)


@pytest.fixture
def launch(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    for pid in list(launcher.running):
        launcher.kill(pid)


@pytest.fixture
def python(tmp_path):
    """Runs a command line to its real exit. The ranks that a launcher starts are new interpreters."""

    def run(*arguments, ranks=0, imported=None):
        port = free_port()
        if ranks:
            options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
            arguments, imported = ["-m", "torch.distributed.run", *options, *arguments], forks.TORCH
        environment = {**ENVIRONMENT, "MASTER_PORT": port}
        process = forks.Process(imported, arguments, tmp_path, tmp_path / "python.out", environment)
        return Outcome(process.wait(), process.output)

    return run
