# Keep a quarter of the parameters, and shrink the live model at the target so that the rest of training is faster.
trainer:
  callbacks+:
    - class_path: prune_kit.callbacks.PruningCallback
      init_args:
        keep_params: 0.25
        shrink_at_target: true
