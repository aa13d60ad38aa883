"""A faulty line in an installed library comes with its package, the user's call, and a way round that works."""

import importlib
import json
import sys

import pytest
import runs
import torch

from leakcb import LeakMonitor
from leakcb.report import command
from leakcb.support import user_code

LIBRARY = """
import torch

class Smoother(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.average = torch.zeros(256)

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x.square().mean(0)
        return x

class Tap(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self._seen = []

    def forward(self, x):
        y = x * 2
        self._seen.append(y.detach())
        return y

class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.records = []

    def forward(self, x):
        self.records.append({"size": len(x), "spread": x.std()})
        return x + self.records[0]["size"]

class Difference(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inputs = []

    def forward(self, x):
        self.inputs.append(x.detach())
        return x * self.inputs[-2:][0]
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    details = folder / "fine_layers-1.2.dist-info"
    details.mkdir(parents=True)
    (folder / "finelayers.py").write_text(LIBRARY)
    (details / "METADATA").write_text("Metadata-Version: 2.1\nName: fine-layers\nVersion: 1.2\n")
    (details / "RECORD").write_text("finelayers.py,,\n")
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("finelayers")
    del sys.modules["finelayers"]


def train(layer, log_dir, way_round=""):
    torch.manual_seed(0)
    encoder = torch.nn.Linear(64, 256)
    with LeakMonitor(log_dir=log_dir) as monitor:
        for _ in range(400):
            hidden = layer(encoder(torch.randn(128, 64)).tanh())
            exec(way_round, {"layer": layer})
            hidden.mean().backward()
            monitor.step()
    return monitor.findings, encoder.weight.grad.sum().item()


def test_a_librarys_line_comes_with_its_package_and_the_users_call(library, tmp_path, capsys):
    (finding,), _ = train(library.Tap(), tmp_path / "logs")
    call = "hidden = layer(encoder(torch.randn(128, 64)).tanh())"
    assert finding.location.source == "self._seen.append(y.detach())"
    assert (finding.location.package, finding.location.caller.source) == ("fine-layers 1.2", call)
    first = runs.record(tmp_path, "finding")[0]["finding"]["location"]
    assert first["caller"]["source"] == call

    capsys.readouterr()
    command.main([str(tmp_path / "logs"), "--json"])
    told = json.loads(capsys.readouterr().out)["runs"][0]["findings"][0]["location"]
    assert (told["package"], told["caller"]["source"]) == ("fine-layers 1.2", call)
    command.main([str(tmp_path / "logs")])
    text = capsys.readouterr().out
    assert "In       fine-layers 1.2\n" in text
    assert f"From     {finding.location.caller}\n" in text


def test_the_package_that_defines_the_model_is_still_a_library(library, tmp_path, monkeypatch):
    monkeypatch.setattr(user_code, "_adopted", set())
    user_code.adopt("finelayers")
    (finding,), _ = train(library.Smoother(), tmp_path / "logs")
    assert finding.location.package == "fine-layers 1.2"
    assert finding.location.caller.file == __file__
    assert "layer.average = layer.average.detach()" in finding.fix


@pytest.mark.parametrize("names", [["Tap"], ["Tap", "Tap", "Tap"], ["Recorder"], ["Difference"]], ids="+".join)
def test_the_way_round_stops_the_growth_and_keeps_the_result(library, names, tmp_path):
    def model():
        return torch.nn.Sequential(*(getattr(library, name)() for name in names))

    (finding,), result = train(model(), tmp_path / "faulty")
    start, _, way_round = finding.fix.partition(": ")
    assert start.endswith("n your own code, after that call"), str(finding)
    assert train(model(), tmp_path / "mended", way_round) == ([], result), str(finding)
