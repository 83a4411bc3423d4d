# Remove channels until the model measures 1.5 times as fast, on the training device and batch.
trainer:
  callbacks+:
    - class_path: prune_kit.callbacks.PruningCallback
      init_args:
        speedup: 1.5
