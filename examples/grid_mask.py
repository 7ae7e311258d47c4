"""An augmentation of your own: GridMask (Chen et al., 2020), which blanks a grid of squares.

swinvit pretrain tiny_vit data.train=packed augment.custom=examples/grid_mask.py:GridMask augment.arguments.chance=0.7
"""

import torch


class GridMask:
    def __init__(self, chance=0.5, squares=4, hidden=0.4):
        self.chance = chance
        self.squares = squares  # along each side
        self.hidden = hidden  # the share of each side that they cover

    def __call__(self, pixels, random):
        """`pixels` are uint8 [B, 3, size, size]. Each image gets the same draws on any number of GPUs."""
        size = pixels.shape[-1]
        places = torch.arange(size, device=pixels.device) * self.squares / size
        offsets = random.uniform("grid offsets", 2)  # [B, 2]
        rows = (places + offsets[:, :1]) % 1 < self.hidden  # [B, size]
        columns = (places + offsets[:, 1:]) % 1 < self.hidden
        is_chosen = random.uniform("grid chance") < self.chance  # [B, 1]
        mask = (rows & is_chosen)[:, :, None] & columns[:, None, :]  # [B, size, size]
        return pixels.masked_fill(mask[:, None], 128)
