"""Moved."""

from bytegate.vocab.gguf import check_gguf as check_gguf
