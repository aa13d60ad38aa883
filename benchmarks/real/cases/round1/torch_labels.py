import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Clips(Dataset):
    def __len__(self):
        return 12800

    def __getitem__(self, index):
        noise = torch.randn(1, 4000, generator=torch.Generator().manual_seed(index))
        return noise + torch.sin(torch.arange(4000) * 0.05 * (1 + index % 4)), index % 4


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv1d(1, 16, 9, 4), nn.ReLU(), nn.Conv1d(16, 32, 9, 2), nn.ReLU(),
        nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 4),
    ).eval()
    guesses, answers = [], []
    with torch.no_grad():
        for clips, labels in DataLoader(Clips(), batch_size=16, num_workers=2):
            guesses += model(clips).log_softmax(1).tolist()
            answers.append(labels.tolist() if "--copy" in sys.argv else labels)
    truth = [int(label) for batch in answers for label in batch]
    print(f"loss {-sum(guess[label] for guess, label in zip(guesses, truth)) / len(truth):.6f}")
