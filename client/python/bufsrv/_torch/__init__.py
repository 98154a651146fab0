"""PyTorch's loaders. The public names are in bufsrv.torch."""
