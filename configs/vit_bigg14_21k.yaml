# ViT-G/14 on ImageNet-21K, with about 1.8 billion parameters. An extrapolation that nobody is known to have trained: this is
# vit_l16_21k, with that recipe's departures, and the model of Zhai et al. (2022), who trained it on JFT-3B.
# `swinvit plan` says which layout suits your cluster.
inherit: vit_l16_21k
model: {name: vit_gigantic_patch14_224}
parallel: {zero: 3}
