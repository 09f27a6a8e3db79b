"""Tool calls and reasoning: a model's syntax as data, the grammar it gives, and a parser for it."""
