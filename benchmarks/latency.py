"""The latency that `leakcb run` adds to a FastAPI service under uvicorn, on loopback.

python benchmarks/latency.py            # the repaired service of examples/service.py
python benchmarks/latency.py --leaky    # the leaking one, whose diagnosis makes the longest pauses

Three servers take turns request by request: an unwatched one, a watched one, and a second unwatched one. The last
shows how far two servers that are the same differ on this machine.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).absolute().parents[1] / "examples"
COMMANDS = {"unwatched": [], "watched": ["-m", "leakcb", "run"], "unwatched again": []}


def start(stack: contextlib.ExitStack, prefix: list[str]) -> http.client.HTTPConnection:
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        options = ["--app-dir", str(EXAMPLES), "--fd", str(listener.fileno()), "--timeout-keep-alive", "600"]
        server = subprocess.Popen(
            [sys.executable, *prefix, "-m", "uvicorn", "service:app", "--log-level", "warning", *options],
            cwd=folder,
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            pass_fds=[listener.fileno()],
        )
        stack.callback(server.wait)
        stack.callback(server.terminate)
        return stack.enter_context(contextlib.closing(http.client.HTTPConnection(*listener.getsockname())))


def seconds_for(connection: http.client.HTTPConnection, path: str) -> float:
    began = time.perf_counter()
    connection.request("GET", path)
    connection.getresponse().read()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=4000)
    parser.add_argument("--warm-up", type=int, default=2000, help="requests that count only toward the longest")
    parser.add_argument("--leaky", action="store_true")
    options = parser.parse_args()
    route = "embed" if options.leaky else "embed_cached"
    times: dict[str, list[float]] = {name: [] for name in COMMANDS}
    with contextlib.ExitStack() as stack:
        servers = {name: start(stack, prefix) for name, prefix in COMMANDS.items()}
        for connection in servers.values():  # This waits until the server is up.
            seconds_for(connection, f"/{route}/0")
        for item in range(1, options.warm_up + options.requests + 1):
            for name in random.sample(list(servers), len(servers)):
                times[name].append(1000 * seconds_for(servers[name], f"/{route}/{item}"))
    base = statistics.median(times["unwatched"][options.warm_up :])
    print(f"{'':16} {'median':>9} {'added':>7} {'99th':>9} {'longest':>9}")
    for name, each in times.items():
        steady = each[options.warm_up :]
        median, rare = statistics.median(steady), statistics.quantiles(steady, n=100)[-1]
        print(f"{name:16} {median:6.3f} ms {median / base - 1:+7.1%} {rare:6.2f} ms {max(each):6.0f} ms")


if __name__ == "__main__":
    main()
