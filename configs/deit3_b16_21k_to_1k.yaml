# DeiT III's fine-tuning on ImageNet-1K, from its README_revenge.md (Touvron et al., 2022). Give the weights of
# deit3_b16_21k as model.init. For ViT-S or L, set model.name=null and their drop-path. Departures: those of deit3_b16_21k.
inherit: deit3_b16_21k
model: {init: required, drop_path: 0.15}
data: {exclude: null}
train: {epochs: 50}
optim: {lr: 3e-4}
run: {milestone_every: 0}
