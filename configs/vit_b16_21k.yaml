# ViT-B/16 on ImageNet-21K, from big_vision's configs/vit_i21k.py (Steiner et al., 2021).
# Departures: 90 epochs, as in the ViT paper, in place of 300. A class token and no pre-logits layer, in place of mean
# pooling, so that timm and transformers load the weights. Bicubic resizing. Mixup pairs neighbours, each pair with
# its own weight. big_vision's decay of 1e-4 is not multiplied by the learning rate, so it is 0.1 in torch's units.
# Two accidents of its RandAugment are not copied. Its Solarize threshold wraps around in uint8 from magnitude 10 on,
# where ours inverts nothing. Its Contrast blends with the number of pixels over 256, where ours takes their mean.
model: {name: vit_base_patch16_224, weight_init: big_vision, head_bias: -10}
data: {exclude: required, image_size: 224, mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}
augment: {crop: inception, crop_area: 0.05, randaugment: 10, randaugment_ops: 2, randaugment_policy: big_vision, mixup: 0.2}
train: {epochs: 90, batch_size: 4096, objective: sigmoid}
optim: {name: adamw, lr: 1e-3, weight_decay: 0.1, clip: 1.0, warmup: 10000, schedule: cosine}
run: {milestone_every: 10 epochs}
transfer: {every: 5 epochs, protocols: [fewshot], final: [finetune]}
