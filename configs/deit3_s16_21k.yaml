# ViT-S/16 on ImageNet-21K, from DeiT III's README_revenge.md (Touvron et al., 2022), which reports 83.1% on ImageNet
# after fine-tuning with a drop-path of 0.05. Departures: those of deit3_b16_21k.
inherit: deit3_b16_21k
model: {name: deit3_small_patch16_224, drop_path: 0.05}
