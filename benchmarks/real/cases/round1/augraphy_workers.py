import random

import cv2
import numpy as np
import torch
from augraphy import AugmentationSequence, Brightness, Gamma
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Pages(Dataset):
    def __init__(self):
        self.wear = AugmentationSequence([Brightness(brightness_range=(0.7, 0.95)), Gamma(gamma_range=(0.7, 1.3))])

    def __len__(self):
        return 400

    def __getitem__(self, index):
        random.seed(index)
        page = np.full((192, 192, 3), 240, np.uint8)
        cv2.putText(page, str(index % 10), (40 + index % 30, 140), cv2.FONT_HERSHEY_SIMPLEX, 4, (20, 20, 20), 8)
        worn = self.wear(page)[0]
        return torch.from_numpy(cv2.resize(worn, (48, 48))).permute(2, 0, 1) / 255, index % 10


if __name__ == "__main__":
    torch.manual_seed(0)
    cv2.setNumThreads(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 22 * 22, 10))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    loader = DataLoader(Pages(), batch_size=4, shuffle=True, num_workers=2, persistent_workers=True)
    for epoch in range(4):
        for pages, digits in loader:
            loss = nn.functional.cross_entropy(model(pages), digits)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"loss {loss.item():.5f}")
