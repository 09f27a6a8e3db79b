"""Moved."""

from bytegate.runtimes.mlx import logits_width as logits_width
