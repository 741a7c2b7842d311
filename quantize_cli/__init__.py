"""Quantize arrays and safetensors checkpoints."""
