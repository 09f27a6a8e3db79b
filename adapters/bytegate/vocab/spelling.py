"""Moved."""

from bytegate.vocab.encoder import UTF8_BYTES as UTF8_BYTES
