"""Chat templates, tools and reasoning."""

from bytegate.chat.format import ChatFormat, Turn, plain_turn
from bytegate.chat.mcp import McpTools
from bytegate.chat.reader import Reader
from bytegate_grammars.toolcalls.reply import CallDelta, Delta, Reply, ToolCall
from bytegate_grammars.toolcalls.tools import Tool, as_tools

__all__ = [
    "CallDelta",
    "ChatFormat",
    "Delta",
    "McpTools",
    "Reader",
    "Reply",
    "Tool",
    "ToolCall",
    "Turn",
    "as_tools",
    "plain_turn",
]
