"""Carry out a plan; validate, inspect and dequantize. Nothing here prints."""
