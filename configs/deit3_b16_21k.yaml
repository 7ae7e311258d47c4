# ViT-B/16 on ImageNet-21K, from the commands in DeiT III's README_revenge.md (Touvron et al., 2022), with the paper's
# LayerScale and test crop. They report 85.7% on ImageNet after 50 more epochs on it, which deit3_b16_21k_to_1k does.
# Departures: CutMix is drawn for each pair of images, not for each batch. The crop has no border of 4 mirrored pixels.
# The rate changes at every step, and its cosine begins after the warm-up. The head and the class token start at zero.
model: {name: deit3_base_patch16_224, layer_scale: 1e-4, drop_path: 0.1, uniform_drop_path: true}
data: {exclude: required, image_size: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225], val_crop: 1.0}
augment: {crop: square, three_augment: true, color_jitter: 0.3, cutmix: 1.0}
train: {epochs: 240, batch_size: 2048, objective: softmax, label_smoothing: 0.1}
optim: {name: lamb, lr: 1e-3, weight_decay: 0.02, clip: 1.0, warmup: 5 epochs, start_lr: 1e-6, final_lr: 1e-5}
run: {milestone_every: 20 epochs}
transfer: {every: 10 epochs, protocols: [fewshot], final: [finetune]}
