# Fine-tune a pretrained ResNet-50 on your own images until it measures 1.5 times as fast. Meant for a GPU.
# Pass --data.root FOLDER, with one subfolder per class.
seed_everything: 0
model:
  arch: resnet50
  weights: DEFAULT
  lr: 0.02
  weight_decay: 1e-4
  channels_last: true
data:
  class_path: prune_kit.recipes.ImageFolder
  init_args:
    root: data/images
    batch_size: 128
    num_workers: 8
trainer:
  max_epochs: 30
  precision: bf16-mixed
pruning:
  speedup: 1.5
