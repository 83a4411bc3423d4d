# Zero two of every four weights, the pattern that sparse tensor cores accept.
trainer:
  callbacks+:
    - class_path: prune_kit.callbacks.PruningCallback
      init_args:
        granularity: "2:4"
