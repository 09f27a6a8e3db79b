"""transformers models, on any device of torch."""
