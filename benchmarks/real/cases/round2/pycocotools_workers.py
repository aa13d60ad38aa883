import random
import sys

import torch
from pycocotools.coco import COCO
from torch import nn
from torch.utils.data import DataLoader, Dataset

IMAGES = 4000
torch.manual_seed(0)
random.seed(0)


def annotation(number):
    outline = [random.random() * 32 for _ in range(80)]
    return {"id": number, "image_id": number // 5, "category_id": 1, "iscrowd": 0, "segmentation": [outline]}


coco = COCO()
coco.dataset = {
    "images": [{"id": number, "height": 32, "width": 32} for number in range(IMAGES)],
    "annotations": [annotation(number) for number in range(IMAGES * 5)],
    "categories": [{"id": 1, "name": "thing"}],
}
coco.createIndex()


class Masks(Dataset):
    def __len__(self):
        return IMAGES

    def __getitem__(self, index):
        masks = [torch.from_numpy(coco.annToMask(item)) for item in coco.loadAnns(coco.getAnnIds(imgIds=index))]
        return torch.stack(masks).float()


model = nn.Conv2d(5, 1, 1)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for masks in DataLoader(Masks(), batch_size=16, shuffle=True, num_workers=0 if "--no-workers" in sys.argv else 2):
    loss = nn.functional.binary_cross_entropy_with_logits(model(masks), masks.amax(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")
