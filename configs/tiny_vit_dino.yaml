# tiny_vit_fast's encoder with DINOv2's loss (Oquab et al., 2024), on a CPU. It follows no published recipe.
# KoLeo compares each image with the 15 others of its group of neighbours in the batch. So small a model uses few
# prototypes unless the probabilities are centred, and gains less from small views than from more steps.
inherit: tiny_vit_fast
augment: {crop_area: 0.4, color_jitter: 0.4, saturation_jitter: 0.2, hue_jitter: 0.1, jitter_chance: 0.6, grey: 0.1}
train: {objective: dino, epochs: 17, group_size: 16}
dino:
  {local_views: 0, local_size: 16, blur: [0, 0, 0], solarize: 0, hidden_dim: 256, bottleneck_dim: 64, prototypes: 1024,
   centring: probabilities, momentum: 0.96, teacher_temperature: [0.04, 0.06], ibot_weight: 0.5}
optim: {lr: 5e-3}
run: {val_every: 20%, log_every: 100}
