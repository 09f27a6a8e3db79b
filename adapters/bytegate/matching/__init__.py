"""A table and a constraint make masks."""
