"""Follows people through a camera feed by matching appearance embeddings from frame to frame."""

import itertools
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass(eq=False)
class Track:
    track_id: int
    thumbnail: torch.Tensor
    feature: torch.Tensor
    last_seen: int

    def refresh(self, crop, feature, frame):
        self.thumbnail, self.feature, self.last_seen = crop.clone(), feature.clone(), frame


def subtract(tracks, others):
    excluded = {track.track_id for track in others}
    return [track for track in tracks if track.track_id not in excluded]


class Camera:
    def __init__(self):
        self.people = [torch.randn(3, 96, 48) for _ in range(4)]

    def read(self):
        if random.random() < 0.6:
            self.people[random.randrange(4)] = torch.randn(3, 96, 48)
        return torch.stack(self.people)


class Tracker:
    def __init__(self, leaky, max_age=15, match_threshold=0.95):
        self.leaky = leaky
        self.max_age, self.match_threshold = max_age, match_threshold
        self.reid = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(864, 64, bias=False)).eval()
        self.active, self.removed = [], []
        self.ids, self.frame = itertools.count(1), 0

    def match(self, feature):
        if not self.active:
            return None
        score, index = (torch.stack([track.feature for track in self.active]) @ feature).max(0)
        return self.active[index] if score > self.match_threshold else None

    @torch.no_grad()
    def update(self, crops):
        self.frame += 1
        for crop, feature in zip(crops, F.normalize(self.reid(crops))):
            if track := self.match(feature):
                track.refresh(crop, feature, self.frame)
            else:
                self.active.append(Track(next(self.ids), crop.clone(), feature.clone(), self.frame))
        expired = [track for track in self.active if self.frame - track.last_seen > self.max_age]
        if self.leaky:
            self.removed.extend(expired)
        else:
            self.removed = expired
        self.active = subtract(self.active, self.removed)
        return [track for track in self.active if track.last_seen == self.frame]


def run(hooks, leaky: bool) -> None:
    torch.manual_seed(0)
    random.seed(0)
    camera, tracker, footfall = Camera(), Tracker(leaky), 0
    for _ in range(1500):
        tracks = tracker.update(camera.read())
        footfall = max(footfall, *(track.track_id for track in tracks))
        hooks.step("predict")
