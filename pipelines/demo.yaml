# Every stage at toy size, on any class folders:  swinvit run demo images=<folder>
# `make demo` runs it on MNIST digits, and transfers to scikit-learn's digits.
variables:
  images: null
  task: digits=download
  out: runs/demo
  recipe: tiny_vit_fast
  settings: [data.image_size=32, train.batch_size=64, train.steps=600, augment.flip=false]
stages:
  pack:
    command: pack {images} {out}/packed --holdout 30
  dedup:
    command: dedup {out}/packed --against {task} --out {out}/dedup
  pretrain:
    command: >
      pretrain {recipe} data.train={out}/packed data.exclude={out}/dedup/exclude.txt run.dir={out}/run
      run.val_every=20% run.log_every=50 transfer.tasks.{task} transfer.every=20% transfer.protocols=[fewshot,linear]
      {settings}
  transfer:
    command: transfer-due {out}/run --wait  # for the evaluations that training has started
  report:
    command: report {out}/run --out {out}/report.html
