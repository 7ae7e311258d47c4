# tiny_vit with Muon (Jordan et al., 2024), growing resolution (Wang et al., EfficientTrain++, 2024), milder crops, and
# the sinusoidal positions and mean pooling of Beyer et al. (2022). docs/benchmarks.md has its results.
# Most of the gain is Muon for every dense layer, at a high rate. Dropping patches did worse than small images, and
# mimetic or whitening initialisation, a moving average and a smaller batch made no difference.
# The crops are for short runs: well beyond 9 epochs they overfit, so set augment.crop_area=0.25 there.
# The small images and the mild crops cost some transfer to tasks of fine texture, until the run has about 9 epochs.
inherit: tiny_vit
model: {pool: mean, positions: sinusoidal}
augment: {crop_area: 0.85}
ramp: {stages: [{until: 0.85, image_size: 32}, {until: 0.96, image_size: 48}]}
train: {epochs: 3.2, onednn: true}
optim: {name: muon_all, lr: 8e-3, betas: [0.9, 0.95], momentum: 0.9, warmup: 3%, schedule: wsd, cooldown: 60%}
