# ViT-S/16 on ImageNet-1K, from big_vision's configs/vit_s16_i1k.py (Beyer et al., 2022), which reports 76.5% top-1.
# Departures: all of the training set is used, not 99%. No pre-logits layer, so that timm loads the weights.
# Bicubic resizing. Mixup pairs neighbours, each pair with its own weight. The decay of 1e-4 is 0.1 in torch's units.
# RandAugment's Solarize and Contrast are as in vit_b16_21k.
model: {name: vit_small_patch16_224, pool: mean, positions: sincos2d, weight_init: big_vision}
data: {image_size: 224, mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}
augment: {crop: inception, crop_area: 0.05, randaugment: 10, randaugment_ops: 2, randaugment_policy: big_vision, mixup: 0.2}
train: {epochs: 90, batch_size: 1024, objective: softmax}
optim: {name: adamw, lr: 1e-3, weight_decay: 0.1, clip: 1.0, warmup: 10000, schedule: cosine}
