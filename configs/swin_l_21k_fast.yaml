# swin_l_21k with Muon (Jordan et al., 2024), a third fewer epochs, and the growing resolution and augmentation of
# EfficientTrain++ (Wang et al., 2024). An extrapolation from tiny models: it has not been run at this scale.
# The first stage takes two crops from each decoding, or the GPU would wait for the loader.
# 112 px is the one smaller size at which windows of 7 tile every stage.
inherit: swin_l_21k
ramp: {stages: [{until: 0.6, image_size: 112, repeats: 2}], augment_from: 0}
train: {epochs: 60}
optim: {name: muon, betas: [0.9, 0.95], momentum: 0.95, warmup: 2%, schedule: wsd, cooldown: 60%}
