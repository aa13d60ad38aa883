import random

import torch
from tokenizers import Tokenizer, models, trainers
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


def read(index, length=6000):
    richness = 1 + index % 2
    return "".join(random.Random(index).choices("ACGT", [1, richness, richness, 1], k=length))


tokenizer = Tokenizer(models.BPE())
tokenizer.train_from_iterator((read(i, 200) for i in range(50)), trainers.BpeTrainer(vocab_size=64, show_progress=False))


class Reads(Dataset):
    def __len__(self):
        return 2000

    def __getitem__(self, index):
        return torch.tensor(tokenizer.encode(read(index)).ids[:1024]), index % 2


model = nn.Sequential(nn.EmbeddingBag(64, 32), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for ids, labels in DataLoader(Reads(), batch_size=4):
    loss = nn.functional.cross_entropy(model(ids), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.6f}")
