"""Reads what leakcb left in the test's working folder, and what it printed."""

import json
import re
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def record(kind):
    lines = [line for file in sorted(Path().rglob("record.jsonl")) for line in file.read_text().splitlines()]
    return [entry for entry in map(json.loads, lines) if entry["type"] == kind]


def actions():
    return [(entry["trigger"], entry["action"]) for entry in record("action")]


def curves():
    """Each TensorBoard tag's values by step. Which steps have a point depends on the run's pace."""
    (file,) = Path().rglob("events.out.tfevents.*.leakcb.*")
    events = EventAccumulator(str(file), size_guidance={"scalars": 0}).Reload()
    return {tag: {point.step: point.value for point in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def output():
    return Path("output.txt").read_text()


def messages():
    """The first line of each message that leakcb has printed."""
    return re.findall(r"^leakcb\b[^:\n]*: .*", output(), re.MULTILINE)


def assert_silent():
    assert not record("finding")
    assert not [action for _, action in actions() if action != "empty_cache"]
    assert record("end")[-1]["outcome"] == "finished"
    assert "no leak" in messages()[-1]
    assert len([message for message in messages() if "empty_cache" not in message]) == 1
