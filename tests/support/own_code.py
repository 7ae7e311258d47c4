"""Code as a user would write it, which tests name in recipes."""

import copy

import torch
from torch import nn

import swinvit


class TwoViews(swinvit.Objective):
    """It has no labels, views of two sizes, a weight of its own, and a buffer that it updates after each step."""

    targets = swinvit.Targets.NOTHING

    @classmethod
    def views(cls, recipe):
        return [swinvit.View(), swinvit.View(size=16)]

    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.predictor = nn.Linear(model.feature_dim, model.feature_dim)
        self.register_buffer("center", torch.zeros(model.feature_dim))
        self.register_buffer("total", torch.zeros(model.feature_dim), persistent=False)

    def forward(self, batch):
        large = self.model.features(batch.views[0], self.drops(batch, 0))
        small = self.model.features(batch.views[1], self.drops(batch, 1))
        if batch.counts:
            self.total += large.detach().sum(0)
        return (self.predictor(small) - large + self.center).square().mean(1)

    def after_step(self, step, ranks):
        self.center.lerp_(ranks.sum(self.total) / self.recipe.train.batch_size, 0.1)
        self.total.zero_()


class Mixer(swinvit.Encoder):
    """It shares no layer with swinvit's models."""

    def __init__(self, num_classes, image_size, width=16):
        super().__init__()
        self.feature_dim = width
        self.stem = nn.Conv2d(3, width, 8, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width)) for _ in range(2))
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, num_classes))

    def tokens(self, images, drops=None):
        x = self.stem(images).flatten(2).mT
        for block in self.blocks:
            x = x + block(x).tanh()
        return x


class Taught(swinvit.Objective):
    """After each step it moves a frozen teacher, and clamps one of its own weights."""

    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.teacher = copy.deepcopy(model).requires_grad_(False)
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, batch):
        features = self.model.features(batch.images)
        difference = features - self.teacher.features(batch.images.flip(3))
        return (difference.square().mean(1) + self.model.classifier(features).logsumexp(1)) * self.scale.mean()

    def after_step(self, step, ranks):
        for teacher, student in zip(self.teacher.parameters(), self.model.parameters()):
            teacher.lerp_(student, 0.5)
        self.scale.clamp_(min=0.997)

    def figures(self):
        return {"scale": self.scale.mean()}
