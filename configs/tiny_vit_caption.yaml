# Captioning pretraining (Tschannen et al., 2023) of tiny_vit_fast's encoder, with a decoder of two blocks.
# It follows no published recipe. The data needs a .txt member for each image.
inherit: tiny_vit_fast
train: {objective: caption}
caption: {depth: 2, heads: 3, max_tokens: 16}
