# Two recipes with three seeds each, beside published weights, as one table in HTML, CSV and LaTeX:
#   swinvit run compare data=<packed folder> task=cifar10=<folder>
# Add recipe=<name> once for each recipe of your own, and train.seed=<number> once for each seed.
variables:
  data: null
  task: null
  out: runs/compare
  baseline: hf:timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k
  protocols: [fewshot, linear]
sweep:
  recipe: [tiny_vit_fast, tiny_swin_fast]
  train.seed: [0, 1, 2]
stages:
  dedup:
    command: dedup {data} --against={task} --out {out}/dedup
  pretrain:
    each: true
    command: pretrain {recipe} data.train={data} data.exclude={out}/dedup/exclude.txt run.dir={out}/{point} {settings}
  transfer:
    each: true
    command: transfer {out}/{point} --task={task} --protocol={protocols} --out {out}/{point}/transfer/final
  baseline:
    after: []
    command: transfer {baseline} --task={task} --protocol={protocols} --out {out}/baseline
  report:
    after: [transfer, baseline]
    command: report {out}/{point} {out}/baseline --out {out}/table.html
