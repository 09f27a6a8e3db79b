"""Token tables, and one small reader for each kind of tokenizer."""
