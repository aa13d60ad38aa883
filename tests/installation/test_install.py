"""The package as users get it, and every example."""

import json
import shutil
import subprocess

import forks
import pytest
from runs import ROOT, events, forked, python
from skips import hydra_app

pytestmark = pytest.mark.slow

FRAMEWORKS = "{'torch', 'lightning', 'transformers', 'hydra', 'tensorboard', 'numpy'}"


def test_importing_loads_no_framework(tmp_path):
    code = f"import sys, leakcb; leakcb.Finding; print({FRAMEWORKS} & set(sys.modules))"
    assert python("-c", code, cwd=tmp_path) == (0, "set()\n")


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("leakcb", "configs", "hydra_plugins"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(source, target):
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", target]
    code, output = python("-m", "pip", "install", *options, source, cwd=target.parent)
    assert code == 0, output
    assert (target / "leakcb/py.typed").exists()
    return {"PYTHONPATH": str(target)}


def test_from_a_wheel_a_leaking_run_is_stopped_and_its_twin_is_not(checkout, tmp_path):
    code, output = python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, cwd=checkout)
    assert code == 0, output
    installed = install(next(tmp_path.glob("*.whl")), tmp_path / "site")
    (tmp_path / "policy.yaml").write_text("on_leak: [warn, snapshot, abort]\n")
    example = [ROOT / "examples/plain_loop.py", "--policy", "policy.yaml"]

    code, output = python(*example, cwd=tmp_path, **installed)
    assert code == 1 and "LeakError" in output and str(tmp_path / "site/leakcb") in output
    (snapshot,) = tmp_path.rglob("snapshots/*.json")
    assert json.loads(snapshot.read_text())["findings"][0]["holder"] == "total in train()"
    assert len(events(tmp_path).Scalars("memory/host/used")) > 10

    code, output = python(*example, "--fixed", cwd=tmp_path, **installed)
    assert code == 0 and output.count("leakcb:") == 1 and "leakcb: no leak in 1,200 steps" in output


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_from_a_git_url_the_presets_load(checkout, tmp_path):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "All"]):
        subprocess.run(["git", *command], cwd=checkout, check=True)
    installed = install(f"git+{checkout.as_uri()}", tmp_path / "site")
    code = "import leakcb.policy.loading as m; print(m.__file__, m.load_policy('abort').actions['leak'][-1].name)"
    assert python("-c", code, cwd=tmp_path, **installed) == (0, f"{tmp_path}/site/leakcb/policy/loading.py abort\n")


@pytest.mark.parametrize(
    ("imported", "command", "repair", "line"),
    [
        (forks.DYNAMO, [ROOT / "examples/plain_loop.py"], "--fixed", "total += loss\n"),
        (
            forks.TRANSFORMERS,
            [ROOT / "examples/hugging_face_trainer.py"],
            "--fixed",
            "self.first_logits.append(sample)\n",
        ),
        (forks.LIGHTNING, [ROOT / "examples/lightning_trainer.py"], "--fixed", "self.val_outputs.append("),
        pytest.param(
            forks.DYNAMO, [ROOT / "examples/hydra_app.py"], "leak=false", "register_forward_hook", marks=hydra_app
        ),
        (forks.LIGHTNING, ["-m", "leakcb", "demo"], "--fixed", 'self.history["error"].append(error)\n'),
    ],
    ids=["plain", "hugging_face", "lightning", "hydra", "demo"],
)
def test_each_example_leaks_and_its_repair_does_not(imported, command, repair, line, tmp_path):
    code, output = forked(imported, *command, cwd=tmp_path)
    assert code == 0 and "leakcb: 1 leak" in output and line in output, output
    code, output = forked(imported, *command, repair, cwd=tmp_path)
    assert code == 0 and output.count("leakcb:") == 1 and "leakcb: no leak" in output, output
