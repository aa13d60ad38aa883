"""What a case is given to connect it to leakcb."""

from __future__ import annotations

from typing import Any


class Hooks:
    """Connects one case to leakcb and notes, from outside, when findings appear."""

    def __init__(self, workdir: str) -> None:
        self.workdir = workdir
        self.watcher: Any = None
        self.plain_loop = False
        self.steps = 0
        self.told_at: dict[str, int] = {}  # by cause
        self.leak_at: dict[str, int] = {}

    def step(self, phase: str = "train") -> None:
        self.monitor().step(phase)
        self.count_step()

    def epoch_end(self) -> None:
        self.monitor().epoch_end()

    def lightning(self) -> list[Any]:
        import lightning

        phases = ("train", "validation", "test", "predict")
        return self._callbacks(lightning.Callback, [f"on_{phase}_batch_end" for phase in phases])

    def hf(self) -> list[Any]:
        import transformers

        return self._callbacks(transformers.TrainerCallback, ["on_step_end", "on_prediction_step"])

    def count_step(self) -> None:
        self.steps += 1
        for finding in self.watcher.findings:
            self.told_at.setdefault(text(finding.cause), self.steps)
            if finding.status == "leak":
                self.leak_at.setdefault(text(finding.cause), self.steps)

    def monitor(self) -> Any:
        import leakcb

        if self.watcher is None:
            self.watcher = leakcb.LeakMonitor(log_dir=self.workdir)
            self.plain_loop = True
        return self.watcher if self.plain_loop else self.watcher.monitor

    def _callbacks(self, base: type, events: list[str]) -> list[Any]:
        import leakcb

        self.watcher = self.watcher or leakcb.LeakCallback(log_dir=self.workdir)
        counter = type("StepCounter", (base,), {event: lambda *_, **__: self.count_step() for event in events})
        return [self.watcher, counter()]


def text(label: Any) -> str:
    return getattr(label, "value", label)
