"""Train a byte-level BPE tokenizer, from files and from an iterator, and constrain with each.

Training needs tokenizers 0.23: pip install "tokenizers<1".
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from tokenizers import ByteLevelBPETokenizer

import bytegate

CITIES = ["Lisbon", "São Paulo", "Kraków", "東京"]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": CITIES}, "raining": {"type": "boolean"}},
    "required": ["city", "raining"],
}
TRAINING = {"vocab_size": 400, "special_tokens": ["<|end|>"], "show_progress": False}


def write_record(vocab: bytegate.Vocabulary) -> str:
    """Random logits stand in for a model: whatever they say, the record is valid."""
    random = np.random.default_rng(0)
    matcher = vocab.matcher(SCHEMA)
    while not matcher.stopped:
        matcher.advance(matcher.pick(random.normal(size=len(vocab)).astype(np.float32)))
    return vocab.decode(matcher.tokens)


def main() -> None:
    lines = [
        json.dumps({"city": city, "raining": rain}, ensure_ascii=False)
        for city in CITIES
        for rain in (True, False)
    ]

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(lines, **TRAINING)
    print("From an iterator:", write_record(bytegate.Vocabulary.load(tokenizer, eos="<|end|>")))

    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus.txt")
        corpus.write_text("\n".join(lines), encoding="utf-8")
        tokenizer = ByteLevelBPETokenizer(add_prefix_space=True, lowercase=True)
        tokenizer.train([str(corpus)], **TRAINING)
        pair = tokenizer.save_model(folder)
        # vocab.json and merges.txt do not record the options, so name them again.
        vocab = bytegate.Vocabulary.load(pair, eos="<|end|>", add_prefix_space=True, lowercase=True)
    print("From files:      ", write_record(vocab))


if __name__ == "__main__":
    main()
