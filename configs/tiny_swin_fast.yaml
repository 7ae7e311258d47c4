# tiny_swin with Muon (Jordan et al., 2024), growing resolution (Wang et al., EfficientTrain++, 2024), Xavier
# initialisation and milder crops. docs/benchmarks.md has its results, and tiny_vit_fast says what helps and what it costs.
# In equal time, 70% of the steps at 32 px did better than 80%. Half the rate loses 1 to 2 points at 3 and 9 epochs.
inherit: tiny_swin
model: {weight_init: xavier}
augment: {crop_area: 0.85}
ramp: {stages: [{until: 0.7, image_size: 32}]}
train: {epochs: 2.9, onednn: true}
optim: {name: muon_all, lr: 1.6e-2, betas: [0.9, 0.95], momentum: 0.9, warmup: 3%, schedule: wsd, cooldown: 60%}
