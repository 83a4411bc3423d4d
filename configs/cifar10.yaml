# ResNet-18 on CIFAR-10, shrunk to half its MACs. For CIFAR-100, change the class path. Meant for a GPU.
seed_everything: 0
model:
  arch: resnet18
  lr: 0.2
  label_smoothing: 0.1
  compile: true
  channels_last: true
data:
  class_path: prune_kit.recipes.CIFAR10
  init_args:
    root: data
    download: true
    batch_size: 512
trainer:
  max_epochs: 60
  precision: bf16-mixed
  benchmark: true
pruning:
  keep_macs: 0.5
