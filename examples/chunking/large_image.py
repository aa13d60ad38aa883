"""Tiles: upscale an image within a memory budget, with no seams."""

import torch
from torch import nn

from leakcb import chunked_apply

# The kernels read 2 + 1 + 1 pixels to each side, which chunked_apply measures.
model = nn.Sequential(
    nn.Conv2d(3, 32, 5, padding=2),
    nn.ReLU(),
    nn.Conv2d(32, 32, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(32, 3 * 2 * 2, 3, padding=1),
    nn.PixelShuffle(2),
)
image = torch.rand(1, 3, 300, 400)

upscaled = chunked_apply(model, image, dim=(2, 3), max_memory="16MiB", progress=True)

print(f"upscaled to {tuple(upscaled.shape)}")
with torch.no_grad():
    print("same as unsplit:", torch.allclose(upscaled, model(image), atol=1e-5))

try:
    chunked_apply(model, image, dim=(2, 3), overlap=1, chunk_size=64)
except ValueError as error:
    print(f"with overlap=1, {error}")
