"""Chat templates, tools and reasoning."""

from bytegate.chat.format import ChatFormat, Turn, plain_turn
from bytegate.chat.reader import Reader
from bytegate_grammars.toolcalls.reply import CallDelta, Delta, Reply, ToolCall

__all__ = ["CallDelta", "ChatFormat", "Delta", "Reader", "Reply", "ToolCall", "Turn", "plain_turn"]
