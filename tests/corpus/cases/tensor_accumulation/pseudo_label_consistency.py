"""Semi-supervised training that pairs each labelled batch with one from a far larger unlabelled set."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset


class WebImages(Dataset):
    def __len__(self):
        return 5_000_000

    def __getitem__(self, index):
        return torch.rand(3, 24, 24)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    labelled = DataLoader(TensorDataset(torch.rand(640, 3, 24, 24), torch.randint(10, (640,))), batch_size=8)
    web = DataLoader(WebImages(), batch_size=16)
    unlabelled = itertools.cycle(web) if leaky else itertools.chain.from_iterable(itertools.repeat(web))
    net = nn.Sequential(nn.Flatten(), nn.Linear(3 * 24 * 24, 48), nn.ReLU(), nn.Linear(48, 10))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for _epoch in range(8):
        for images, labels in labelled:
            extra = next(unlabelled)
            guesses = net(extra).argmax(1)
            loss = F.cross_entropy(net(images), labels) + F.cross_entropy(net(extra.flip(3)), guesses)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            hooks.step()
        hooks.epoch_end()
