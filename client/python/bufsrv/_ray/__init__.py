"""What is behind bufsrv.ray. Unlike that module, none of these imports PyTorch when it loads."""
