# ViT-L/16 on ImageNet-21K as in Table 3 of Dosovitskiy et al. (2021), with the paper's pre-logits layer. Its Table 2
# gives 85.30% on ImageNet after fine-tuning at 512 px with an average of the weights, which is the rule vit512.
# Export it with --backbone.
# Extrapolations, where the paper is silent for 21K: the sigmoid loss with a head bias of -10, the crop, the
# initialisation and clipping at 1 are big_vision's. The decay of 0.03 is read in torch's units. Bicubic resizing.
model: {name: vit_large_patch16_224, pre_logits: true, dropout: 0.1, weight_init: big_vision, head_bias: -10}
data: {exclude: required, image_size: 224, mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}
augment: {crop: inception, crop_area: 0.05}
train: {epochs: 90, batch_size: 4096, objective: sigmoid}
optim: {name: adamw, lr: 1e-3, weight_decay: 0.03, clip: 1.0, warmup: 10000, schedule: linear}
run: {milestone_every: 10 epochs}
transfer: {every: 5 epochs, protocols: [fewshot], final: [finetune], options: {rule: vit512}}
