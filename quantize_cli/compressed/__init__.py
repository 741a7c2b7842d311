"""The compressed-tensors vocabulary: stored tensors, the config, and what each runtime accepts."""
