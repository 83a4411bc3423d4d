# Zero half of the convolutions' (K, C) kernels. Shapes stay, so the model gets no faster.
trainer:
  callbacks+:
    - class_path: prune_kit.callbacks.PruningCallback
      init_args:
        granularity: kernel
        sparsity: 0.5
