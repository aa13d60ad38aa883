"""Programs written against a release keep working, and its files keep opening. Additions pass; changes fail."""

import dataclasses
import json
import pickle
import platform
from pathlib import Path

import pytest
from compatibility import surface
from compatibility.surface import STORED

import leakcb

RELEASES = sorted(STORED.iterdir())
# Defaults that were changed on purpose. The changelog has the upgrade steps.
NEW_DEFAULTS = {("chunked_apply", "verify"): "True", ("chunked_apply", "overlap"): "None"}


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def promised(release):
    return json.loads((release / "surface.json").read_text())


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def accepts_the_same_calls(old, new):
    def positional(parameters):
        return [each for each in parameters if each[1].startswith("POSITIONAL")]

    kept = all(each in new for each in old) and positional(new)[: len(positional(old))] == positional(old)
    return kept and all(each in old or each[2] is not None or each[1].startswith("VAR") for each in new)


def includes(new, old):
    """Whether `new` is `old`, but for more keys in its mappings."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and includes(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return isinstance(new, list) and len(new) == len(old) and all(map(includes, new, old))
    return new == old


def fields(value, path=""):
    """The path of every key, at any depth, except for the gauges of a sample, which depend on the machine."""
    if isinstance(value, list):
        return {each for item in value for each in fields(item, path)}
    if not isinstance(value, dict) or path.endswith("/values"):
        return {path}
    return {each for key, item in value.items() for each in fields(item, f"{path}{value.get('type', '')}/{key}")}


def test_the_comparison_of_signatures_allows_only_additions():
    a, b = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]
    assert accepts_the_same_calls([a], [a, b])
    for changed in ([a], [b, a], [a, [*b[:2], "2"]], [a, ["b", "KEYWORD_ONLY", "1"]], [a, b, ["c", *a[1:]]]):
        assert not accepts_the_same_calls([a, b], changed)


def test_signatures(promised):
    now = surface.signatures()
    intended = {
        name: [[parameter, kind, NEW_DEFAULTS.get((name, parameter), default)] for parameter, kind, default in old]
        for name, old in promised["signatures"].items()
    }
    assert [name for name, old in intended.items() if not accepts_the_same_calls(old, now[name])] == []


@pytest.mark.parametrize("what", ["attributes", "flags"])
def test_no_name_is_gone(promised, what):
    now = getattr(surface, what)()
    assert [(owner, name) for owner, names in promised[what].items() for name in names if name not in now[owner]] == []


def test_exit_codes(release, promised):
    assert promised["exit codes"].items() <= surface.exit_codes(release).items()


def test_presets_and_policy_keys(promised):
    assert includes(surface.presets(), promised["presets"])
    for name, keys in promised["presets"].items():
        leakcb.LeakMonitor(name, checkpoint=lambda: None, **keys)


def test_a_stored_policy_runs_the_same_actions(release, promised):
    assert {name: surface.actions(release / "policies" / name) for name in promised["policies"]} == promised["policies"]


def test_a_stored_record_gives_the_same_report(release, monkeypatch):
    monkeypatch.chdir(release)
    reports = {log_dir: Path(name) for log_dir, name in surface.REPORTS.items() if Path(name).exists()}
    assert reports
    for log_dir, report in reports.items():
        assert includes(json.loads(surface.command("report", log_dir, "--json")[1]), json.loads(report.read_text()))


def test_a_new_run_writes_the_same_tags_and_fields(release, promised):
    surface.leak("run")
    missing = set(promised["tags"]) - set(surface.tags("run"))
    assert missing <= (
        set() if platform.libc_ver()[0] == "glibc" else {"memory/host/live_heap", "memory/host/mapped_files"}
    )
    assert fields(surface.entries(release / "run")) <= fields(surface.entries("run"))
    old, new = (
        json.loads(next(Path(folder, "rank0/snapshots").glob("0001-step*-leak.json")).read_text())
        for folder in (release / "run", "run")
    )
    assert fields(old) <= fields(new)
    assert [leakcb.Finding(**each).status for each in old["findings"]] == ["leak"]


def test_stored_pickles_load(release, promised):
    finding, event, error = pickle.loads((release / "objects.pickle").read_bytes())
    assert (type(finding), type(event), type(error)) == (leakcb.Finding, leakcb.Event, leakcb.LeakError)
    assert includes(dataclasses.asdict(finding), promised["finding"])
    assert (event.trigger, event.findings, event.log_dir) == ("leak", (finding,), Path("run"))
    assert isinstance(error, RuntimeError)
    assert error.findings == [finding]
    assert finding.holder in str(finding)
