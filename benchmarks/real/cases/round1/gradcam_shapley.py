import torch
from pytorch_grad_cam import ShapleyCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputReST
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(),
    nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 5),
)
loader = DataLoader(TensorDataset(torch.randn(800, 3, 32, 32), torch.randint(5, (800,))), batch_size=4)
focus = 0.0
for images, labels in loader:
    with ShapleyCAM(model=model, target_layers=[model[2]]) as cam:
        maps = cam(input_tensor=images, targets=[ClassifierOutputReST(label) for label in labels.tolist()])
    focus += float(maps.mean())
print(f"focus {focus / len(loader):.5f}")
