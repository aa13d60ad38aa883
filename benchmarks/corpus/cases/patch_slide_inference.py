"""Scores the patches of a whole-slide image, loaded by a worker process, and notes where each batch came from."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

GRID = 40


class SlidePatches(Dataset):
    def __len__(self):
        return GRID * GRID

    def __getitem__(self, index):
        patch = torch.rand(3, 16, 16, generator=torch.Generator().manual_seed(index))
        return patch, torch.tensor(divmod(index, GRID))


@torch.no_grad()
def score_slide(model, loader, hooks, leaky):
    coordinates, scores = [], []
    for patches, where in loader:
        scores.extend(model(patches).sigmoid().flatten().tolist())
        coordinates.append(where if leaky else where.tolist())
        hooks.step("predict")
    rows, columns = torch.cat([torch.as_tensor(part) for part in coordinates]).T
    return torch.zeros(GRID, GRID).index_put_((rows, columns), torch.tensor(scores))


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1)).eval()
    score_slide(model, DataLoader(SlidePatches(), batch_size=4, num_workers=1), hooks, leaky)
