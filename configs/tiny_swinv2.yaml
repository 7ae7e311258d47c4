# tiny_swin as a Swin V2 (Liu et al., 2022). It follows no published recipe.
inherit: tiny_swin
model: {name: swinv2_tiny_window4_64}
