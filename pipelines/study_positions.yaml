# Position embeddings (table 8 of the ViT paper), at a size for two CPU cores:
#   swinvit run study_positions data=<packed folder> task=cifar10=<folder>
variables:
  data: null
  task: null
  out: runs/study_positions
  recipe: [tiny_vit_fast, model.pool=token, model.positions=learned, data.image_size=32, model.name=vit_tiny_patch8_32, train.steps=300]
sweep:
  model.positions: [none, learned, learned_2d, sinusoidal]
stages:
  pretrain:
    each: true
    command: pretrain {recipe} data.train={data} run.dir={out}/{point} run.val_every=0 {settings}
  transfer:
    each: true
    command: transfer {out}/{point} --task={task} --protocol fewshot_big_vision --shots 10 --seeds 10 --out {out}/{point}/transfer/final
  report:
    command: report {out}/{point} --out {out}/report.html
