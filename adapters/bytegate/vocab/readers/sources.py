"""Moved."""

from bytegate.vocab.files import HUB_ID as HUB_ID
from bytegate.vocab.files import take_hub_options as take_hub_options
