"""Self-distillation whose targets are centred by a running mean that is kept in a buffer."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

leaky = True  # the scorer replaces every use of this switch by a constant


class CentredLoss(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))

    def forward(self, student, teacher):
        targets = ((teacher - self.centre) / 0.05).softmax(1).detach()
        batch_mean = teacher.mean(0) if leaky else teacher.detach().mean(0)
        self.centre.mul_(0.9).add_(batch_mean, alpha=0.1)
        return F.cross_entropy(student / 0.1, targets)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    student = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 32))
    teacher = copy.deepcopy(student)
    criterion = CentredLoss(32)
    optimizer = torch.optim.AdamW(student.parameters())
    for _epoch in range(8):
        for _ in range(100):
            views = torch.randn(32, 64)
            loss = criterion(student(views), teacher(views + 0.1 * torch.randn_like(views)))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            hooks.step()
        hooks.epoch_end()
