"""Each fix is applied as it is printed. The growth must stop, and the job's result must stay the same."""

import re
import runpy
import textwrap

import pytest
import torch

from leakcb import LeakMonitor

HEAD = """
import collections, dataclasses
import torch

def block():
    return torch.rand(16 * 1024)

def output(model):
    return model(torch.rand(64, 64)).tanh().exp()

def run(step):
    model, total = torch.nn.Linear(64, 256), 0.0
"""
JOBS = {
    "unread": """
        kept = []
        for _ in range(300):
            kept.append(block())
            step()
    """,
    "read only behind a flag that is off": """
        kept, plots = [], False
        for _ in range(300):
            kept.append(block())
            if plots:
                print(torch.stack(kept))
            step()
    """,
    "NumPy views of tensors": """
        firsts = []
        for _ in range(300):
            first = torch.rand(64, 256)[0].numpy()
            firsts.append(first)
            step()
        total += sum(each.sum() for each in firsts)
    """,
    "window in a list": """
        frames, width = [], 4
        for _ in range(300):
            frames.append(block())
            if len(frames) >= width:
                total += torch.stack(frames[-width:]).sum().item()
            step()
    """,
    "window in a dict": """
        memory = {}
        for t in range(300):
            memory[t] = block()
            for earlier in range(t - 3, t):
                if earlier in memory:
                    total += memory[earlier].sum().item()
            step()
    """,
    "window in a tensor": """
        rows = torch.empty(0, 4096)
        for _ in range(300):
            rows = torch.cat([rows, torch.rand(1, 4096)])
            total += rows[-8:].sum().item()
            step()
    """,
    "cursor": """
        class Stream:
            def __init__(self):
                self.rows, self.at = [], 0

            def feed(self):
                self.rows.extend([block(), block(), block()])
                read = 0.0
                while self.at + 2 <= len(self.rows):
                    read += torch.stack(self.rows[self.at : self.at + 2]).sum().item()
                    self.at += 2
                return read

        stream = Stream()
        for _ in range(300):
            total += stream.feed()
            step()
    """,
    "one field of a dict": """
        history = []
        for _ in range(300):
            history.append({"weights": block(), "loss": torch.rand(1).item()})
            total += history[-1]["weights"].sum().item()
            step()
        total += sum(entry["loss"] for entry in history)
    """,
    "one field of an object": """
        @dataclasses.dataclass
        class Trial:
            score: float
            weights: torch.Tensor

        trials = []
        for _ in range(300):
            trials.append(Trial(torch.rand(1).item(), block()))
            step()
        for trial in trials:
            total += trial.score
    """,
    "cache": """
        cache = {}
        for number in range(400):
            name = f"file{number}"
            if name not in cache:
                cache[name] = block()
            total += cache[name].sum().item()
            step()
    """,
    "cache behind a method": """
        class Cache:
            def __init__(self):
                self.entries = {}

            def find(self, key):
                return self.entries.get(key)

        cache = Cache()
        for number in range(300):
            if cache.find(number) is None:
                cache.entries[number] = block()
            step()
    """,
    "window on what a function returns": """
        bank = []

        def remember(value):
            bank.append(value)
            return bank

        for _ in range(300):
            total += torch.cat(remember(block())[-4:]).sum().item()
            step()
    """,
    "two views of one storage in an object": """
        @dataclasses.dataclass
        class Pair:
            first: torch.Tensor
            second: torch.Tensor

        pairs = []
        for _ in range(300):
            whole = block()
            pairs.append(Pair(whole[:4], second=whole[4:8]))
            step()
        for pair in pairs:
            total += (pair.first * pair.second).sum().item()
    """,
    "graphs in a record": """
        rows = []
        for number in range(300):
            loss = output(model).mean()
            rows.append({"step": number, "loss": loss * 2})
            total += rows[-1]["loss"].item()
            step()
    """,
    "graphs in a record that is still to be used": """
        rows = []
        for number in range(300):
            row = {"step": number, "loss": output(model).mean()}
            rows.append(row)
            row["loss"].backward(retain_graph=True)
            step()
        total += sum(each["loss"].item() for each in rows)
    """,
    "graphs among numbers": """
        log = collections.defaultdict(list)
        for number in range(300):
            for name, value in {"rate": 0.1, "loss": output(model).mean()}.items():
                log[name].append(value)
            step()
        total += sum(log["loss"]).item()
    """,
    "graphs from two lines": """
        losses = []
        for number in range(300):
            losses.append(output(model).mean())
            step()
            losses.append(output(model).std())
        total += torch.stack(losses).sum().item()
    """,
    "graphs that nothing reads": """
        outputs = []
        for number in range(300):
            outputs.append(output(model))
            step()
    """,
    "views in a tuple": """
        firsts = []
        for number in range(300):
            firsts.append((number, block()[:4]))
            step()
        total += sum(each.sum().item() for _, each in firsts)
    """,
    "two lists side by side": """
        inputs, targets = [], []
        for _ in range(300):
            inputs.append(block())
            targets.append(block())
            total += (inputs[-1] + targets[-1]).sum().item()
            step()
    """,
    "a sum of numbers and tensors": """
        class Meter:
            def __init__(self):
                self.sum = 0

            def add(self, value, count):
                self.sum += value * count

        meters = {"rate": Meter(), "loss": Meter()}
        for _ in range(500):
            loss = output(model).mean()
            loss.backward(retain_graph=True)
            for name, value in {"rate": 0.1, "loss": loss}.items():
                meters[name].add(value, 2)
            step()
        total += meters["loss"].sum.item() + meters["rate"].sum
    """,
}


def run(text, file):
    file.write_text(text)
    torch.manual_seed(0)
    job = runpy.run_path(str(file))["run"]
    with LeakMonitor(log_dir=file.with_suffix("")) as monitor:
        result = job(monitor.step)
    return result, monitor.findings


def source_of(body):
    return HEAD + textwrap.indent(textwrap.dedent(body), "    ") + "    return total\n"


def applied(text, finding):
    """Follows the Fix row word for word."""
    first, *others = finding.fix.split("   And at ")
    changes = [(finding.location.line, first), *((int(re.match(r".*?:(\d+)", each)[1]), each) for each in others)]
    lines = text.splitlines()
    for number, change in sorted(changes, reverse=True):
        line = lines[number - 1]
        indent = line[: -len(line.lstrip())]
        code = indent + change.partition(": ")[2]
        if found := re.search(r"(?:Store|Add) (.*)(\.detach\(\)) instead", change):
            lines[number - 1] = line.replace(found[1], found[1] + found[2])
        elif found := re.search(r"Keep a copy: (\w+)(\.\w+\(\))", change):
            lines[number - 1] = line.replace(f"({found[1]})", f"({found[1]}{found[2]})")
        elif "before this line" in first.lower():
            lines.insert(number - 1, code)
        elif "after this line" in first.lower():
            lines.insert(number, code)
        else:
            lines[number - 1] = code
    return "\n".join(lines)


@pytest.mark.parametrize("name", JOBS)
def test_the_fix_stops_the_growth_and_keeps_the_result(name, tmp_path):
    text = source_of(JOBS[name])
    result, (finding,) = run(text, tmp_path / "faulty.py")
    assert run(applied(text, finding), tmp_path / "mended.py") == (result, []), str(finding)


@pytest.mark.parametrize(
    ("read", "words"),
    [
        ("total += sum(kept).sum().item()", "running total"),
        ("total += len(kept)", "counter"),
        ("total += max(each[0].item() for each in kept)", "reads all of it"),
        ("total += kept[number // 2][0].item()", "by position"),
        ("total += kept[0][0].item() + kept[-1][0].item()", "reads all of it"),
    ],
)
def test_nothing_is_dropped_that_a_read_needs(read, words, tmp_path):
    body = f"kept = []\nfor number in range(200):\n    kept.append(torch.rand(4096))\n    {read}\n    step()\n"
    _, (finding,) = run(source_of(body), tmp_path / "job.py")
    assert words in finding.fix
    assert finding.fix.startswith(f"job.py:{finding.location.line + 1} ")


def test_a_field_stays_if_old_items_are_asked_for_its_length(tmp_path):
    body = """
        groups = []
        for number in range(300):
            groups.append({"number": number, "members": [block()]})
            step()
        total += sum(len(group["members"]) for group in groups)
    """
    _, (finding,) = run(source_of(body), tmp_path / "job.py")
    assert "reads all of it" in finding.fix


def test_a_table_of_requests_under_way_is_never_cleared(tmp_path):
    body = """
        active = {}
        for number in range(400):
            active[number] = block()
            if number % 2 and number > 2:
                total += active.pop(number - 2).sum().item()
            step()
    """
    _, (finding,) = run(source_of(body), tmp_path / "job.py")
    assert finding.fix.endswith("`finally` block: active.pop(number, None)")
    assert "clear" not in finding.fix
