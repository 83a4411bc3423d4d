"""Every private name of PyTorch or Lightning that prune_kit needs, and every patch, each with its reason."""
