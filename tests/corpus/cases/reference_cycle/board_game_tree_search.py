"""Trains a value network on shallow tree searches, with the garbage collector turned off for steady step times."""

import gc
import weakref

import torch
import torch.nn.functional as F
from torch import nn

leaky = True  # the scorer replaces every use of this switch by a constant


class Node:
    def __init__(self, board, parent=None):
        self.board = board
        self.children = []
        if parent is not None:
            self.parent = parent if leaky else weakref.proxy(parent)
            parent.children.append(self)


def search(value):
    root = Node(torch.randn(8, 19, 19))
    for _ in range(6):
        Node(root.board + 0.1 * torch.randn(8, 19, 19), root)
    with torch.no_grad():
        return root.board, max(value(child.board.flatten()) for child in root.children)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    value = nn.Sequential(nn.Linear(8 * 19 * 19, 16), nn.ReLU(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(value.parameters(), lr=1e-4)
    gc.disable()
    for _ in range(1000):
        board, target = search(value)
        optimizer.zero_grad()
        F.mse_loss(value(board.flatten()), target).backward()
        optimizer.step()
        hooks.step()
    gc.enable()
