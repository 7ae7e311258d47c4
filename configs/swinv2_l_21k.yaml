# Swin V2-L on ImageNet-21K, from Microsoft's configs/swinv2/swinv2_large_patch4_window12_192_22k.yaml (Liu et al., 2022).
# They report 87.6% on ImageNet after fine-tuning at 384 px. Departures: those of swin_t_21k.
inherit: swinv2_b_21k
model: {name: swinv2_large_window12_192}
