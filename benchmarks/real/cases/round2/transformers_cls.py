import sys

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import DistilBertConfig, DistilBertModel

torch.manual_seed(0)
model = DistilBertModel(DistilBertConfig(vocab_size=2000, dim=192, hidden_dim=192, n_layers=1, n_heads=2)).eval()
documents = torch.randint(2000, (1000, 128))

vectors = []
with torch.no_grad():
    for ids in DataLoader(documents, batch_size=4):
        first = model(input_ids=ids).last_hidden_state[:, 0, :].numpy()
        vectors.append(first.copy() if "--copy" in sys.argv else first)
matrix = np.concatenate(vectors)
print(matrix.shape, f"{np.abs(matrix).mean():.5f}")
