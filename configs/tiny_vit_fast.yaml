# tiny_vit with Muon (Jordan et al., 2024), growing resolution (Wang et al., EfficientTrain++, 2024), milder crops, and
# the sinusoidal positions and mean pooling of Beyer et al. (2022). docs/benchmarks.md has the comparison and ablations.
inherit: tiny_vit
model: {pool: mean, positions: sinusoidal}
augment: {crop_area: 0.85}
ramp: {stages: [{until: 0.85, image_size: 32}, {until: 0.96, image_size: 48}]}
train: {epochs: 3.2, onednn: true}
optim: {name: muon_all, lr: 8e-3, betas: [0.9, 0.95], momentum: 0.9, warmup: 3%, schedule: wsd, cooldown: 60%}
