# The flagship: ViT-L/16 on ImageNet-21K, from big_vision's configs/vit_i21k.py, which gives this size stronger
# augmentation. Departures: those of vit_b16_21k.
# By `swinvit plan`'s estimate, 128 images at a time fit a 40 GB GPU in bf16 with no activation checkpointing.
# ZeRO-1 saves 2.5 GB of it, sends no more than DDP, and hides half of what it sends behind the forward pass.
inherit: vit_b16_21k
model: {name: vit_large_patch16_224}
augment: {randaugment: 15, mixup: 0.5}
parallel: {zero: 1, activation_checkpointing: 0}
