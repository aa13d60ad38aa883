"""Hands each device test to a fork server, which runs it in a process and a working folder of its own.

A test takes parameters that can be pickled, and no fixtures.
"""

import functools
import inspect
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
SIMULATED = "HOLLOW_CUDA" in os.environ
DESCRIBE_MACHINE = """
import json, torch
name = torch.cuda.get_device_name()
print(json.dumps({"name": name, "count": torch.cuda.device_count(), "torch": torch.__version__}))
"""

# Some libraries ask at import whether there is a GPU. Asked in the usual way, that leaves CUDA unusable in a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "LEAKCB_DISABLE"):
    os.environ.pop(name, None)
# The processes that tests start must find leakcb where it is not installed.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))

servers = {}


@functools.cache
def machine():
    done = subprocess.run([sys.executable, "-c", DESCRIBE_MACHINE], capture_output=True, text=True)
    if done.returncode:
        pytest.exit(f"torch cannot use CUDA here; run `python3 dev.py cuda`\n{done.stderr}", returncode=1)
    return json.loads(done.stdout.splitlines()[-1])


def server_for(item):
    """torch reads the allocator's settings as it is imported, so each setting needs a server of its own."""
    allocator = item.get_closest_marker("allocator")
    settings = allocator.args[0] if allocator else None
    # Lightning and transformers are imported only for the files that run a job from loops.py.
    modules = ("loops",) if hasattr(item.module, "Job") else ()
    if (settings, modules) not in servers:
        servers[settings, modules] = subprocess.Popen(
            [sys.executable, "-u", HERE / "fork_server.py", "serve", *modules],
            env={**os.environ, **({"PYTORCH_CUDA_ALLOC_CONF": settings} if settings else {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
    return servers[settings, modules]


def run_alone(item, folder):
    """Return the exit code and the output of the test's process."""
    arguments = {name: item.funcargs[name] for name in inspect.signature(item.obj).parameters}
    environment = {"HOLLOW_CUDA_DEVICES": "2"} if item.get_closest_marker("two_devices") else {}
    (folder / "test.pickle").write_bytes(pickle.dumps((item.path.stem, item.originalname, arguments, environment)))
    server = server_for(item)
    print(folder, file=server.stdin, flush=True)
    if not (code := server.stdout.readline()):
        pytest.fail("the fork server has ended", pytrace=False)
    return int(code), (folder / "output.txt").read_text(errors="replace")


@pytest.fixture(autouse=True)
def _working_folder(tmp_path):
    """Asks for `tmp_path` on behalf of every test."""


def pytest_runtest_setup(item):
    if SIMULATED and item.get_closest_marker("real_gpu"):
        pytest.skip("needs a real GPU")
    if machine()["count"] < 2 and item.get_closest_marker("two_devices") and not SIMULATED:
        pytest.skip("needs two devices")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    item = pyfuncitem
    item.user_properties.append(("machine", machine()))
    code, output = run_alone(item, item.funcargs["tmp_path"])
    if code:
        pytest.fail(f"{output}\nThe test's process ended with code {code}.", pytrace=False)
    if "The run goes on." in output and not item.get_closest_marker("expects_failure_report"):
        pytest.fail(f"{output}\nleakcb reported a failure of its own.", pytrace=False)
    if item.get_closest_marker("shown"):
        item.user_properties.append(("shown", output))
    print(output)
    return True


def pytest_sessionfinish():
    for server in servers.values():
        # The group holds a test that is still running after an interrupt, too.
        os.killpg(server.pid, signal.SIGKILL)
        server.communicate()


def pytest_terminal_summary(terminalreporter):
    found = None
    for report in [report for group in terminalreporter.stats.values() for report in group]:
        properties = dict(report.user_properties) if getattr(report, "when", None) == "call" else {}
        found = properties.get("machine", found)
        if "shown" in properties:
            terminalreporter.section(report.head_line)
            terminalreporter.write(properties["shown"])
    if found:
        where = "a simulated device, not a GPU" if SIMULATED else found["name"]
        terminalreporter.section(f"Run on {where}, with torch {found['torch']}")
