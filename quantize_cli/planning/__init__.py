"""Tensor roles + policy + headers → a plan. This package never reads a weight."""
