# Zero 80% of the single weights. Shapes stay, so the model gets no faster.
trainer:
  callbacks+:
    - class_path: prune_kit.callbacks.PruningCallback
      init_args:
        granularity: weight
        sparsity: 0.8
