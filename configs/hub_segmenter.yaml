# A pretrained segmenter at 1.5 times its speed, with no masks to learn from.
# prune-kit prune configs/hub_segmenter.yaml --data FOLDER --report report.html
model:
  class_path: prune_kit.recipes.HubModel
  init_args:
    arch: nvidia/segformer-b0-finetuned-ade-512-512
pruning:
  speedup: 1.5
  dimensions: all
  task: segmentation
