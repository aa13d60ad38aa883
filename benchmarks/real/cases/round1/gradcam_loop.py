import sys

import torch
from pytorch_grad_cam import GradCAM
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(),
    nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 5),
)
loader = DataLoader(TensorDataset(torch.randn(1920, 3, 32, 32), torch.randint(5, (1920,))), batch_size=8)
cam, focus = None, 0.0
for images, labels in loader:
    if cam is None or "--reuse" not in sys.argv:
        cam = GradCAM(model=model, target_layer=model[2])
    maps = cam(input_tensor=images, target_category=labels.tolist())
    focus += torch.from_numpy(maps).nan_to_num().mean().item()
print(f"focus {focus / len(loader):.5f}")
