"""Safetensors files and model folders. This package knows nothing of quantization."""
