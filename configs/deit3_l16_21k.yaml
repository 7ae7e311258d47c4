# ViT-L/16 on ImageNet-21K, from DeiT III's README_revenge.md (Touvron et al., 2022), which reports 87.0% on ImageNet
# after fine-tuning with a drop-path of 0.4. Departures: those of deit3_b16_21k.
inherit: deit3_b16_21k
model: {name: deit3_large_patch16_224, drop_path: 0.3}
