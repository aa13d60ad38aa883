"""Jobs that are reached from outside while they run: ranks, a server's workers and a kernel."""

import contextlib
import http.client
import socket
import subprocess
import sys
import time

import forks
import pytest
from jupyter_client import BlockingKernelClient, write_connection_file
from launcher.support import RUN, environment, write

from leakcb.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the launcher and the fork server need Linux")
RANK = """
import os, pathlib, sys, time, torch, torch.distributed as dist
from leakcb import LeakMonitor
rank, here = int(sys.argv[1]), pathlib.Path.cwd()
dist.init_process_group("gloo", (here / "store").as_uri(), rank=rank, world_size=2)
table = torch.ones((1 + rank) << 20)
with LeakMonitor(log_dir=(here / "logs").as_uri()) as monitor:
    while not os.path.exists("stop"):
        monitor.step()
        time.sleep(0.01)
dist.barrier()
"""
APP = """
import torch
model, outputs = torch.nn.Linear(256, 256), []
async def app(scope, receive, send):
    outputs.append(model(torch.ones(64, 256)))
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})
"""
CELL = """
import lightning, torch
class Net(lightning.LightningModule):
    def __init__(self, keeps):
        super().__init__()
        self.head, self.keeps, self.outputs = torch.nn.Linear(512, 512), keeps, []
    def training_step(self, batch, index):
        output = self.head(batch)
        if self.keeps:
            self.outputs.append(output)
        return output.sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)
def fit(keeps):
    trainer = lightning.Trainer(max_epochs=2, barebones=True, accelerator="cpu")
    trainer.fit(Net(keeps), torch.utils.data.DataLoader(torch.ones(1024, 512), batch_size=64))
    return trainer
"""


def test_census_of_two_ranks_through_a_url(tmp_path, capsys):
    write(tmp_path, RANK)
    census = ["census", (tmp_path / "logs").as_uri(), "--timeout", "200"]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(2):
            ranks.append(forks.Process(forks.TORCH, ["train.py", rank], tmp_path, tmp_path / "said", environment()))
            stack.callback(ranks[-1].kill)
        while sum(each.stat().st_size > 0 for each in tmp_path.glob("logs/rank*/record.jsonl")) < 2:
            assert all(each.poll() is None for each in ranks), ranks[0].output
            time.sleep(0.05)
        assert main(census) == 0
        (tmp_path / "stop").touch()
        assert [each.wait() for each in ranks] == [0, 0]
    first, second = capsys.readouterr().out.split("\n\n")
    assert "rank 0" in first and "4.0 MiB" in first and "rank 1" in second and "8.0 MiB" in second
    assert main([*census[:-1], "0.1"]) == 2
    assert "the job has ended" in capsys.readouterr().out


def test_abort_in_one_worker_shuts_the_whole_server_down(tmp_path, capsys):
    write(tmp_path, APP, "app.py")
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        options = ["--fd", str(listener.fileno()), "--workers", "2", "--lifespan", "off", "--no-access-log"]
        options += ["--timeout-worker-healthcheck", "200"]
        server = subprocess.Popen(
            [*RUN, "--policy", "abort", "--log-dir", "logs", "-m", "uvicorn", "app:app", *options],
            cwd=tmp_path,
            env=environment(),
            stderr=stack.enter_context((tmp_path / "said").open("w")),
            pass_fds=[listener.fileno()],
        )
        stack.callback(server.wait)
        stack.callback(server.terminate)
        while server.poll() is None and (tmp_path / "said").read_text().count("Started server process") <= 2:
            connection = http.client.HTTPConnection(*listener.getsockname(), timeout=0.5)
            with contextlib.closing(connection), contextlib.suppress(OSError):
                connection.request("GET", "/")
                connection.getresponse().read()
            time.sleep(0.01)
        said = (tmp_path / "said").read_text()
        assert server.poll() == 1, said
    assert "the policy is shutting the server down" in said and "at step" not in said
    assert main(["census", str(tmp_path / "logs"), "--timeout", "0.1"]) == 2
    assert "At step" not in capsys.readouterr().out
    assert main(["report", str(tmp_path / "logs")]) == 1


@pytest.fixture
def run_cell(tmp_path):
    """Runs a cell in a real kernel, and returns all that it has shown."""
    file, _ = write_connection_file(str(tmp_path / "kernel.json"), ip="127.0.0.1", key=b"test")
    arguments, settings = ["-m", "ipykernel_launcher", "-f", file], {"IPYTHONDIR": str(tmp_path / "ipython")}
    kernel = forks.Process(forks.LIGHTNING, arguments, tmp_path, tmp_path / "said", settings)
    client = BlockingKernelClient(connection_file=file)

    def run(code):
        shown = []
        client.execute_interactive(code, output_hook=lambda message: shown.append(message["content"]), timeout=200)
        return "".join(
            each.get("text") or each.get("data", {}).get("text/plain") or "".join(each.get("traceback", ()))
            for each in shown
        )

    try:
        client.load_connection_file()
        client.start_channels(hb=False)  # A kernel that is slow to start would miss a heartbeat and count as dead.
        client.wait_for_ready(timeout=200)
        yield run
    finally:
        client.stop_channels()
        kernel.kill()


def test_a_watched_cell_with_a_lightning_trainer(run_cell):
    run_cell("%load_ext leakcb")
    run_cell(CELL.lstrip())
    said = run_cell("%%leakcb\ntrainer = fit(keeps=True)")
    assert "memory leak" in said and "Cell In[2], line 9   self.outputs.append(output)" in said
    said = run_cell("%%leakcb\ntrainer = fit(keeps=False)")
    assert "leakcb: no leak in 32 steps" in said and "no variable" not in said
    assert run_cell("trainer.callbacks") == "[]"
    said = run_cell("%%leakcb\n1 / 0")
    assert "ZeroDivisionError" in said and "ipython.compile" not in said
