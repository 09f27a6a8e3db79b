"""A table and a constraint make masks."""

from bytegate.matching.batch import apply_masks, bitmasks
from bytegate.matching.compiled import GrammarCache
from bytegate.matching.matcher import Matcher

__all__ = ["GrammarCache", "Matcher", "apply_masks", "bitmasks"]
