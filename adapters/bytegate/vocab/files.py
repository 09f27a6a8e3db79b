"""Getting the bytes of a tokenizer file, from a path or a URL."""

from bytegate_grammars.errors import VocabularyError


def refuse_placeholder(start: bytes, name: str) -> None:
    if not start.strip():
        raise VocabularyError(f"{name} is empty: download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise VocabularyError(f"{name} is a Git LFS pointer, not the file itself: run `git lfs pull`.")
