"""Lifts the 2D keypoints of a long video to 3D and saves a drawing of the skeleton for every twentieth frame."""

from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import torch
from torch import nn

matplotlib.use("Agg")

JOINTS, WINDOW = 17, 9
CHAINS = [[0, 1, 2, 3], [0, 4, 5, 6], [0, 7, 8, 9, 10], [8, 11, 12, 13], [8, 14, 15, 16]]


class Lifter(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(WINDOW * JOINTS * 2, width), nn.GELU(), nn.Linear(width, JOINTS * 3))

    def forward(self, window):
        pose = self.net(window.flatten()).view(JOINTS, 3)
        return pose - pose[0]


def draw_skeleton(axes, pose):
    for chain in CHAINS:
        axes.plot(pose[chain, 0], pose[chain, 2], linewidth=2)
    axes.set_axis_off()


class FrameExporter:
    def __init__(self, folder, leaky):
        self.leaky = leaky
        self.folder = Path(folder, "pose3d")
        self.folder.mkdir(exist_ok=True)

    def export(self, index, pose):
        if self.leaky:
            figure = plt.figure(figsize=(6.4, 4.8))
        else:
            figure = plt.figure("pose", figsize=(6.4, 4.8))
            for line in list(figure.gca().lines):
                line.remove()
        draw_skeleton(figure.gca(), pose.numpy())
        plt.savefig(self.folder / f"{index:05d}.jpg", dpi=100)


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    frames = 1000
    keypoints = torch.randn(frames + WINDOW, JOINTS, 2).cumsum(0) / 30
    model, exporter = Lifter().eval(), FrameExporter(hooks.workdir, leaky)
    with torch.no_grad():
        for index in range(frames):
            pose = model(keypoints[index : index + WINDOW])
            if index % 20 == 0:
                exporter.export(index, pose)
            hooks.step("predict")
