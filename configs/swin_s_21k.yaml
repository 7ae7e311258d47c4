# Swin-S on ImageNet-21K, from Microsoft's configs/swin/swin_small_patch4_window7_224_22k.yaml (Liu et al., 2021).
# Departures: those of swin_t_21k.
inherit: swin_t_21k
model: {name: swin_small_patch4_window7_224, drop_path: 0.2}
