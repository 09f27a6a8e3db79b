"""The exact bytes and kind of each token id.

`table` is what every reader makes, and `encoder` turns text into its tokens. `sources` tells what a source
is, and calls its reader: `llamacpp`, `huggingface`, `transformers`, `sentencepiece` or `ranks`.
"""
