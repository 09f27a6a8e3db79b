"""A table and a constraint make masks."""

from bytegate.matching.compiled import GrammarCache
from bytegate.matching.matcher import Matcher, apply_masks, bitmasks

__all__ = ["GrammarCache", "Matcher", "apply_masks", "bitmasks"]
