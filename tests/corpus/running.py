"""Runs one variant of a case in a fork of this process, so that the frameworks are imported only once."""

from __future__ import annotations

import gc
import importlib.util
import json
import os
import resource
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from disguise import disguise, restore
from hooks import Hooks, text
from variants import variant_of

RUN_SECONDS = 180


def describe(finding: Any, script: Path, origins: dict[int, set[str]], names: dict[str, str]) -> dict[str, Any]:
    """In the case's own names and lines, which its truth uses."""
    where = finding.location
    in_script = where is not None and Path(where.file).name == script.name
    return {
        "status": text(finding.status),
        "cause": text(finding.cause),
        "holder": restore(finding.holder or "", names),
        "advice": restore(f"{finding.explanation} {finding.fix}", names),
        "source": sorted(origins.get(where.line, ())) if in_script else [],
    }


def run_case(path: Path, leaky: bool, workdir: str, disguised: bool) -> dict[str, Any]:
    import torch

    torch.set_num_threads(1)
    script, names = Path(workdir, "job.py"), {}
    source, origins = variant_of(path, leaky)
    if disguised:
        source, names = disguise(source, foreign=[Hooks])
    else:
        script.write_text(source)
    spec = importlib.util.spec_from_file_location("job", script)
    assert spec
    module = sys.modules["job"] = importlib.util.module_from_spec(spec)
    exec(compile(source, script, "exec", dont_inherit=True), vars(module))
    gc.collect()
    hooks, peak_before = Hooks(workdir), peak_bytes()
    getattr(module, names.get("run", "run"))(hooks, leaky)
    if hooks.plain_loop:
        hooks.watcher.close()
    findings = [describe(finding, script, origins, names) for finding in hooks.watcher.findings]
    return {
        "steps": hooks.steps,
        "told_at": hooks.told_at,
        "leak_at": hooks.leak_at,
        "findings": findings,
        "peak_rise": peak_bytes() - peak_before,
    }


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def start(path: Path, leaky: bool, folder: Path, disguised: bool) -> int:
    """Fork one run; it leaves `output.txt` and, if it finishes, `result.json` in `folder`."""
    (folder / "work").mkdir(parents=True)
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    try:
        output = os.open(folder / "output.txt", os.O_WRONLY | os.O_CREAT)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(folder / "work")
        signal.alarm(RUN_SECONDS)
        (folder / "result.json").write_text(json.dumps(run_case(path, leaky, str(folder / "work"), disguised)))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
