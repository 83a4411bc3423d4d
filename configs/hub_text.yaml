# A pretrained text classifier at twice its speed, from a file of one example a line, with no labels.
# prune-kit prune configs/hub_text.yaml --data lines.txt --report report.html
model:
  class_path: prune_kit.recipes.HubModel
  init_args:
    arch: distilbert/distilbert-base-uncased-finetuned-sst-2-english
pruning:
  speedup: 2
  dimensions: all
  effort: normal
