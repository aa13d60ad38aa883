"""Imports the frameworks once, then forks a process for each test that it reads from stdin.

A test thus starts with no context, no cache and no peak, and with none of pytest's frames or objects for leakcb to
read. This process never touches CUDA, which would make it unusable in a fork.
"""

import atexit
import faulthandler
import gc
import importlib
import os
import pickle
import reprlib
import signal
import subprocess
import sys
import traceback
from pathlib import Path

TIMEOUT_SECONDS = 120


def print_failure(error):
    """Assertions are not rewritten here, so the variables beside the one that failed are shown in their place."""
    traceback.print_exception(error)
    shorten = reprlib.Repr()
    shorten.maxother = shorten.maxstring = 400
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for name, value in frames[-1].f_locals.items() if isinstance(error, AssertionError) else ():
        print(f"  {name} = {shorten.repr(value)}")


def run_test(folder):
    """Call the test that `folder` describes, with that as the working folder and its output in output.txt."""
    os.chdir(folder)
    output = os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(TIMEOUT_SECONDS)
    try:
        module, function, arguments, environment = pickle.loads(Path("test.pickle").read_bytes())
        os.environ.update(environment)
        getattr(importlib.import_module(module), function)(**arguments)
    except BaseException as error:
        print_failure(error)
        return 1
    finally:
        # This is what the interpreter does at its exit, without the seconds that unloading the frameworks takes.
        atexit._run_exitfuncs()
    return 0


def in_fork(function, *arguments):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    code = 1
    try:
        # The server's exit handlers would remove files that it still needs.
        atexit._clear()
        code = function(*arguments)
    finally:
        os._exit(code)


def start_cuda():
    sys.modules["torch"].empty(1, device="cuda")
    return 0


def serve(modules):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for name in ("pytest", "device", "results", "torch._dynamo", "torch.utils.tensorboard", *modules):
        importlib.import_module(name)
    from leakcb import LeakMonitor, census, chunked_apply  # noqa: F401

    # A collection in a fork would otherwise copy every page that holds one of the server's objects.
    gc.freeze()
    can_fork = in_fork(start_cuda) == 0
    for line in sys.stdin:
        folder = line.rstrip("\n")
        code = (
            in_fork(run_test, folder) if can_fork else subprocess.call([sys.executable, "-u", __file__, "run", folder])
        )
        print(code, file=answers)


if __name__ == "__main__":
    sys.exit(run_test(sys.argv[2]) if sys.argv[1] == "run" else serve(sys.argv[2:]))
