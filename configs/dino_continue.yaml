# Continues DINOv2's training from its published weights, on your own images and with no labels. It follows no paper.
# The published weights lack the head, and a random one would wreck them. So only the head learns at first, and
# afterwards the encoder learns at a small fraction of its rate. KoLeo compares the images of each group of 16.
model: {init: "hf:facebook/dinov2-small"}
data: {image_size: 224}
augment: {crop_area: 0.32, color_jitter: 0.4, saturation_jitter: 0.2, hue_jitter: 0.1, jitter_chance: 0.8, grey: 0.2}
train: {objective: dino, steps: 2000, batch_size: 64, group_size: 16, onednn: true}
dino: {local_views: 4, local_size: 98, prototypes: 4096, centring: probabilities, momentum: 0.99, head_warmup: 25%, teacher_temperature: [0.04, 0.04]}
optim: {name: adamw, lr: 1e-3, encoder_lr_factor: 0.01, layer_decay: 0.9, warmup: 5%, clip: 3.0}
run: {val_every: 10%, log_every: 10}
