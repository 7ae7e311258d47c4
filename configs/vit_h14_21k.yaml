# ViT-H/14 on ImageNet-21K. An extrapolation: this is vit_l16_21k, from big_vision, with the larger model of
# Dosovitskiy et al. (2021), and with that recipe's departures.
inherit: vit_l16_21k
model: {name: vit_huge_patch14_224}
parallel: {zero: null}
