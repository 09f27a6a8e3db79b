"""Moved."""

from bytegate.runtimes.mlx import open_mlx as open_mlx
