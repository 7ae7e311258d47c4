model: {name: vit_tiny_patch4_8, dim: 8, depth: 1, heads: 1, drop_path: 0.1}
data: {train: packed, exclude: exclude.txt, image_size: 8}
augment: {mixup: 0.8, cutmix: 1.0, erase: 0.5}
train: {steps: 8, batch_size: 4, ema: 0.9, precision: fp32}
optim: {lr: 0.02}
run: {dir: run, log_every: 1}
