"""A loss of your own: the focal loss (Lin et al., 2017), which counts easy samples less.

swinvit pretrain tiny_vit data.train=packed train.objective=examples/focal_loss.py:FocalLoss train.arguments.gamma=1
"""

import swinvit


class FocalLoss(swinvit.Objective):
    def __init__(self, model, recipe, gamma=2.0):
        super().__init__(model, recipe)
        self.gamma = gamma

    def forward(self, batch):
        logits = self.model(batch.images, self.drops(batch)).float()  # [B, classes]
        log_probabilities = logits.log_softmax(1)
        difficulty = (1 - log_probabilities.exp()).clamp(min=1e-6) ** self.gamma
        targets = batch.labels.dense(logits.shape[1])  # after mixup or CutMix, an image has two classes
        targets = targets.lerp(targets.mean(1, keepdim=True), self.recipe.train.label_smoothing)
        return -(targets * difficulty * log_probabilities).sum(1)  # one loss for each sample
