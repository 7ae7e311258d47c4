# Swin-T on ImageNet-21K, from Microsoft's configs/swin/swin_tiny_patch4_window7_224_22k.yaml (Liu et al., 2021),
# whose rates per 512 images are multiplied out here for a batch of 4096.
# Departures: mixup or CutMix is drawn for each pair of images, not for each batch. RandAugment warps bilinearly.
# The head starts at zero.
# The final fine-tuning follows their rule on ImageNet-1K, and the ViT paper's on other tasks.
model: {name: swin_tiny_patch4_window7_224, drop_path: 0.1}
data: {exclude: required, image_size: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
augment: {randaugment: 9, randaugment_policy: timm, mixup: 0.8, cutmix: 1.0, erase: 0.25}
train: {epochs: 90, batch_size: 4096, objective: softmax, label_smoothing: 0.1}
optim: {name: adamw, lr: 1e-3, weight_decay: 0.05, clip: 5.0, warmup: 5 epochs, start_lr: 1e-6, final_lr: 1e-5}
run: {milestone_every: 10 epochs}
transfer: {every: 5 epochs, protocols: [fewshot], final: [finetune], options: {rule: swin}}
