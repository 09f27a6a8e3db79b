"""llama.cpp and transformers: tokens in, logits out, and hooks for their own loops."""
