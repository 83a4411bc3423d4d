# Remove channels until half the multiply-accumulates are left.
# The + appends to the run's own callbacks instead of replacing them.
trainer:
  callbacks+:
    - class_path: prune_kit.callbacks.PruningCallback
      init_args:
        keep_macs: 0.5
