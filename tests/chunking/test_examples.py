import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    "point_cloud.py": r"still in training mode: True\nsame as unsplit: True",
    "language_model.py --tiny": r"chunked_backward: .* error 0\.00%\n.*by rows: .* error [1-9]\d+\.",
    "large_image.py": r"upscaled to \(1, 3, 600, 800\)\nsame as unsplit: True\n.*at least overlap=4",
    "data_set.py": r"embedded 5,000 rows.*\nsame as the model on its own: True",
    "lazy_rows.py": r"first spike at 12,345",
    "early_release.py": r"(?s)still needed by.*corner.*freed 64 MiB\nthis tensor was freed",
}


@pytest.mark.parametrize(("command", "expected"), EXAMPLES.items(), ids=list(EXAMPLES))
def test_example(command, expected, capsys, monkeypatch):
    if command.startswith("language_model"):
        pytest.importorskip("transformers")
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(ROOT / "examples/chunking" / sys.argv[0]), run_name="__main__")
    assert re.search(expected, capsys.readouterr().out)


def test_every_example_is_listed():
    assert {path.name for path in ROOT.glob("examples/chunking/*.py")} == {name.split()[0] for name in EXAMPLES}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_benchmark_runs():
    options = ["--rows", "20000", "--repeats", "1", "--only", "inference/chunked_apply$"]
    output = subprocess.check_output([sys.executable, ROOT / "benchmarks/chunking.py", *options], text=True)
    assert re.search(r"inference/chunked_apply +\d+-\d+ ", output)
