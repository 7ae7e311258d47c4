# ViT-L/16 with DINOv2's loss, from dinov2/configs/ssl_default_config.yaml (Oquab et al., 2024), on 32 GPUs of 64 images.
# Their KoLeo compares the images of one GPU, and ours those of a group of 64 neighbours in the batch, on any layout.
# Departures: hidden patches lie in three round blobs, not in rectangles. The patch embedding's rate is not cut to a
# fifth. The prototypes have no learned length. Drop-path draws each sample by itself. Clipping is over all weights.
model: {name: vit_large_patch16_224, layer_scale: 1e-5, drop_path: 0.3, uniform_drop_path: true}
data: {exclude: required, image_size: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
augment: {crop_area: 0.32, color_jitter: 0.4, saturation_jitter: 0.2, hue_jitter: 0.1, jitter_chance: 0.8, grey: 0.2}
train: {objective: dino, steps: 125000, batch_size: 2048, group_size: 64}
optim: {name: adamw, lr: 5.657e-3, final_lr: 1e-6, warmup: 10%, layer_decay: 0.9, weight_decay: 0.04, final_weight_decay: 0.4, clip: 3.0}
run: {val_every: 10%, milestone_every: 20%}
transfer: {every: 10%, protocols: [knn], final: [linear]}
