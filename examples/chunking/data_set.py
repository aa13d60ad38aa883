"""A data set: embed every row of a DataLoader into a file, which may be larger than memory."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from leakcb import chunked_apply

model = nn.Sequential(nn.Linear(32, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 64))
features, labels = torch.randn(5000, 32), torch.randint(10, (5000,))
loader = DataLoader(TensorDataset(features, labels), batch_size=512)

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "embeddings.npy")
    out = torch.from_numpy(np.lib.format.open_memmap(path, "w+", np.float32, (len(features), 64)))

    # The function gets each batch as the loader gives it. `module` puts the model in eval mode meanwhile.
    chunked_apply(lambda batch: model(batch[0]), loader, out=out, module=model, verify=True, progress=True)

    del out  # This closes the file.
    stored = torch.from_numpy(np.load(path))
    print(f"embedded {len(stored):,} rows into {path.name}")
    print("same as the model on its own:", torch.allclose(stored, model.eval()(features), atol=1e-5))
