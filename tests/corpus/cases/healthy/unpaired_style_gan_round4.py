"""Unpaired image translation whose discriminator also sees a history of generated images."""

import random

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class ImagePool:
    def __init__(self, pool_size):
        self.pool_size, self.num_images, self.images = pool_size, 0, []

    def query(self, image):
        image = image.detach()
        if self.num_images < self.pool_size:
            self.num_images += 1
            self.images.append(image)
        elif random.random() > 0.5:
            slot = random.randrange(self.pool_size)
            image, self.images[slot] = self.images[slot], image
        return image


class Domains(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.rand(3, 96, 96), torch.rand(3, 96, 96) ** 2


class Translator(L.LightningModule):
    def __init__(self, pool_size=300):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Conv2d(3, 3, 1)
        self.critic = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(432, 1))
        self.fake_pool = ImagePool(pool_size)

    def descend(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def training_step(self, batch, batch_idx):
        source, real = batch
        generator_optimizer, critic_optimizer = self.optimizers()
        fake = self.generator(source)
        self.descend(generator_optimizer, (self.critic(fake) - 1).square().mean())
        loss = (self.critic(real) - 1).square() + self.critic(self.fake_pool.query(fake)).square()
        self.descend(critic_optimizer, loss.mean())

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=1e-3) for part in (self.generator, self.critic)]


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    random.seed(0)
    trainer = L.Trainer(
        max_epochs=5,
        callbacks=hooks.lightning(),
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        default_root_dir=hooks.workdir,
    )
    trainer.fit(Translator(), DataLoader(Domains()))
