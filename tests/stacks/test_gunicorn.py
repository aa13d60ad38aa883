"""gunicorn under `leakcb run`: each worker is watched, and the master gives no verdict."""

import http.client
import socket
import subprocess
import time

import pytest
from launcher.support import RUN, environment, records, write
from runs import record

from leakcb.cli import main

APP = """
import torch

table, kept = torch.ones(1 << 20), []

def app(environ, start_response):
    result = table[: 1 << 17] * 2
    if environ["PATH_INFO"] == "/keep":
        kept.append(result)
    start_response("200 OK", [])
    return [b"ok"]
"""


@pytest.mark.parametrize(("options", "leaks"), [(["--preload"], True), (["--preload"], False), ([], False)])
def test_a_worker_gives_the_only_verdict_and_answers_while_idle(options, leaks, tmp_path, capsys):
    write(tmp_path, APP, "app.py")
    write(tmp_path, "control_socket_disable = True", "gunicorn.conf.py")
    said = tmp_path / "said"
    with socket.create_server(("127.0.0.1", 0)) as listener, said.open("w") as output:
        address = listener.getsockname()
        command = [*RUN, "--log-dir", "logs", "-m", "gunicorn", "-b", f"fd://{listener.fileno()}", "-t", "600"]
        streams = {"stdout": output, "stderr": output, "pass_fds": [listener.fileno()]}
        server = subprocess.Popen([*command, *options, "app:app"], cwd=tmp_path, env=environment(), **streams)
    try:
        for _ in range(1000):
            connection = http.client.HTTPConnection(*address)
            connection.request("GET", "/keep" if leaks else "/")
            assert connection.getresponse().read() == b"ok"
            connection.close()
            if "Held by" in said.read_text() if leaks else any("host/used" in r.read_text() for r in records(tmp_path)):
                break
            time.sleep(0.05)
        assert main(["census", str(tmp_path / "logs"), "--timeout", "200"]) == 0
    finally:
        server.terminate()
        server.wait()
    assert "table" in capsys.readouterr().out
    last_line = [line for line in said.read_text().splitlines() if line.startswith("leakcb")][-1]
    assert "curves and record in" in last_line
    assert ("kept[*]" in last_line) == leaks
    assert [entry["outcome"] for entry in record(tmp_path, "end")] == ["finished"]
