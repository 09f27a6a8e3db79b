"""One reader for each kind of tokenizer. `sources` tells which one to call."""
