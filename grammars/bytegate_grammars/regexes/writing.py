"""Moved."""

from bytegate_grammars.escaping import pattern_for

escape = pattern_for
