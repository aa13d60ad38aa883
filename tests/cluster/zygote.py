"""Imports the frameworks once, then forks a process for each job that it reads from stdin."""

import atexit
import gc
import importlib
import json
import os
import sys
from pathlib import Path


def run(job):
    os.setsid()
    os.chdir(job["folder"])
    os.environ.update(job["environment"])
    output = os.open(f"{job['name']}.out", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    code = 0
    with open(f"{job['name']}.json", "w") as result:
        try:
            json.dump(getattr(importlib.import_module(job["module"]), job["function"])(*job["arguments"]), result)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            code = 1
    # What the interpreter does at its exit, without the seconds that unloading the frameworks takes.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def main():
    for name in ("pytest", "cluster.trainers", "transformers.trainer", "torch._dynamo", "torch.utils.tensorboard"):
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        job = json.loads(line)
        if "wait" in job:
            pid, status = os.waitpid(job["wait"], os.WNOHANG)
            print(json.dumps(os.waitstatus_to_exitcode(status) if pid else None), flush=True)
        elif pid := os.fork():
            print(pid, flush=True)
        else:
            run(job)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])
    main()
