# A pretrained detector with four fifths of its MACs, with no boxes to learn from. Its own image size is 800.
# prune-kit prune configs/hub_detector.yaml --data FOLDER --report report.html
model:
  class_path: prune_kit.recipes.HubModel
  init_args:
    arch: facebook/detr-resnet-50
    image_shape: [3, 480, 640]
pruning:
  keep_macs: 0.8
  dimensions: all
  task: detection
