# Swin V2-B on ImageNet-21K, from Microsoft's configs/swinv2/swinv2_base_patch4_window12_192_22k.yaml (Liu et al., 2022).
# They report 87.1% on ImageNet after fine-tuning at 384 px with windows of 24, which is what the rule `swin` does.
# Departures: those of swin_t_21k.
inherit: swin_t_21k
model: {name: swinv2_base_window12_192, drop_path: 0.2}
data: {image_size: 192}
optim: {weight_decay: 0.1}
