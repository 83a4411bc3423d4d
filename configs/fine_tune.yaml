# A short fine-tuning of a pretrained ResNet-50 on your own images, which ends with half its MACs. Meant for a GPU.
# The dense model learns for 45% of the run, and is then cut once, with a refit.
# Pass --data.root FOLDER, with one subfolder per class.
seed_everything: 0
model:
  arch: resnet50
  weights: DEFAULT
  lr: 0.02
  weight_decay: 1e-4
  label_smoothing: 0.1
  channels_last: true
data:
  class_path: prune_kit.recipes.ImageFolder
  init_args:
    root: data/images
    batch_size: 128
    num_workers: 8
trainer:
  max_epochs: 8
  precision: bf16-mixed
pruning:
  keep_macs: 0.5
  shrink_at_target: true
