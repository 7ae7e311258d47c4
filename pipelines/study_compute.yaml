# Transfer against compute for ViT, Swin and a BiT-style ResNet (figure 5 of the ViT paper), at a size for two CPU cores:
#   swinvit run study_compute data=<packed folder> task=cifar10=<folder>
variables:
  data: null
  task: null
  out: runs/study_compute
  recipe: [tiny_swin, data.image_size=32]
sweep:
  - {name: vit-short, model.name: vit_tiny_patch8_32, model.dim: 96, model.depth: 4, model.heads: 3, train.steps: 200}
  - {name: vit-long, model.name: vit_tiny_patch8_32, model.dim: 96, model.depth: 4, model.heads: 3, train.steps: 800}
  - {name: swin-short, train.steps: 200}
  - {name: swin-long, train.steps: 800}
  - &resnet
    name: resnet-short
    model.name: timm:resnetv2_50x1_bit
    model.arguments: {channels: [128, 128, 128, 128], stem_chs: 32}
    model.dim: null
    model.depth: null
    model.heads: null
    train.steps: 200
  - {<<: *resnet, name: resnet-long, train.steps: 800}
stages:
  pretrain:
    each: true
    command: pretrain {recipe} data.train={data} run.dir={out}/{point} run.val_every=0 {settings}
  transfer:
    each: true
    command: transfer {out}/{point} --task={task} --protocol fewshot_big_vision --shots 10 --seeds 10 --out {out}/{point}/transfer/final
  report:
    command: report {out}/{point} --out {out}/report.html
