# For a pretrained backbone under a new head: train for 45% of the run, cut once to half the MACs with a refit,
# and train the smaller model from there. Giving a schedule or a criterion would replace that with the ramp.
trainer:
  callbacks+:
    - class_path: prune_kit.callbacks.PruningCallback
      init_args:
        keep_macs: 0.5
        shrink_at_target: true
