# A ViT of 0.5M parameters for a CPU and images of 32 to 64 px. It follows no paper: the architecture is that of
# Dosovitskiy et al. (2021), scaled down, with the usual AdamW recipe and no regularisation, which so small a model
# does not need. docs/benchmarks.md has its result on Tiny ImageNet.
model: {name: vit_tiny_patch8_64, dim: 96, depth: 4, heads: 3}
data: {image_size: 64, val_crop: 1.0}
augment: {crop_area: 0.5}
train: {epochs: 5, batch_size: 128}
optim: {name: adamw, lr: 2e-3, weight_decay: 0.05, warmup: 10%, schedule: cosine}
run: {log_every: 20, checkpoint_every: 500}
