import gc
import sys
import tempfile

import matplotlib
import torch
from torch import nn

matplotlib.use("Agg")
import matplotlib.pyplot as plt

torch.manual_seed(0)
images = nn.functional.interpolate(torch.rand(320, 1, 4, 4), size=32, mode="bilinear")
model = nn.Sequential(nn.Flatten(), nn.Linear(1024, 32), nn.ReLU(), nn.Linear(32, 1024), nn.Unflatten(1, (1, 32, 32)))
optimizer = torch.optim.Adam(model.parameters(), 1e-3)


@torch.no_grad()
def log_reconstruction(path):
    figure, axes = plt.subplots(1, 2, figsize=(10, 5))
    for axis, image in zip(axes, (images[:1], model(images[:1]))):
        axis.imshow(image[0, 0].numpy())
        axis.set_axis_off()
    figure.savefig(path)
    if "--close" in sys.argv:
        plt.close(figure)
        gc.collect()


with tempfile.TemporaryDirectory() as folder:
    for epoch in range(30):
        for batch in torch.utils.data.DataLoader(images, batch_size=32, shuffle=True):
            loss = nn.functional.mse_loss(model(batch), batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        log_reconstruction(f"{folder}/{epoch}.jpg")
print(f"loss {loss.item():.5f}")
