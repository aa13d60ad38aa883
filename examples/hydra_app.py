"""A Hydra app that takes its policy from the `leakcb_policy` config group. It registers a hook at every step.

python examples/hydra_app.py                        # leaks
python examples/hydra_app.py leakcb_policy=abort
python examples/hydra_app.py 'leakcb_policy.on_leak=[warn,snapshot]'
python examples/hydra_app.py leak=false             # the repair
"""

import hydra
import torch
from omegaconf import DictConfig
from torch import nn

from leakcb import LeakMonitor


def hidden_features(model: nn.Sequential, inputs: torch.Tensor, *, leak: bool) -> tuple[torch.Tensor, torch.Tensor]:
    seen = {}
    handle = model[0].register_forward_hook(lambda module, args, output: seen.update(features=output.detach().clone()))
    outputs = model(inputs)
    if not leak:
        handle.remove()
    return outputs, seen["features"]


@hydra.main(version_base=None, config_path="../configs", config_name="train")
def main(cfg: DictConfig) -> None:
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = torch.randn(20, 32, 32)
    with LeakMonitor(cfg.leakcb_policy, log_dir=cfg.log_dir) as monitor:
        for _ in range(cfg.epochs):
            for inputs in monitor.watch(batches):
                outputs, features = hidden_features(model, inputs, leak=cfg.leak)
                optimizer.zero_grad()
                (outputs - inputs[:, :1]).square().mean().backward()
                optimizer.step()
    print(f"mean feature {features.mean():.3f}")


if __name__ == "__main__":
    main()
