"""The implementation of bufsrv.ray. None of these modules imports PyTorch when it loads."""
