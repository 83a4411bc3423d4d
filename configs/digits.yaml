# A small run that needs no download and no GPU. Copy it to start your own.
seed_everything: 0
model:
  arch: resnet18
  lr: 5e-2
data:
  class_path: prune_kit.recipes.Digits
  init_args:
    batch_size: 64
trainer:
  max_epochs: 8
pruning:
  keep_macs: 0.25
  start_epoch: 1
  end_epoch: 4
