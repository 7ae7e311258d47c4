inherit: tiny_swin
ramp: {stages: [{until: 0.5, image_size: 32}, {until: 0.85, image_size: 48}]}
train: {epochs: 3}
optim: {name: muon, lr: 4e-3, betas: [0.9, 0.95], momentum: 0.9, warmup: 3%, schedule: wsd, cooldown: 60%}
