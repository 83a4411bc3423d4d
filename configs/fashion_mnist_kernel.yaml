# ResNet-18 on Fashion-MNIST under torch.compile, with 80% of its (K, C) kernels zeroed. Meant for a GPU.
# For a folder that holds the four .gz files, such as Debian's dataset-fashion-mnist, pass --data.root FOLDER.
seed_everything: 0
model:
  arch: resnet18
  lr: 0.2
  compile: true
  channels_last: true
data:
  class_path: prune_kit.recipes.FashionMNIST
  init_args:
    root: data
    download: true
    batch_size: 512
trainer:
  max_epochs: 15
  precision: bf16-mixed
  benchmark: true
pruning:
  granularity: kernel
  sparsity: 0.8
  start_epoch: 2
  end_epoch: 10
