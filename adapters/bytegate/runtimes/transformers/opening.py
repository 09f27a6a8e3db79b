"""Moved."""

from bytegate.runtimes.transformers import open_transformers as open_transformers
