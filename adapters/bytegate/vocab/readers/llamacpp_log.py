"""Moved."""

import sys

from bytegate.vocab.llamacpp import quiet as quiet

sys.modules[__name__] = sys.modules["bytegate.vocab.llamacpp"]
