"""The models that our own loop runs: tokens in, logits out."""
