"""Moved."""

from bytegate_grammars.regexes import sample_texts as sample_texts
