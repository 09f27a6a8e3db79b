"""Chat templates, tools and reasoning."""

from bytegate.chat.format import ChatFormat, Turn, plain_turn
from bytegate.chat.mcp import McpTools
from bytegate.chat.rendering import check_fits
from bytegate_grammars.toolcalls.reply import CallDelta, Delta, Reader, Reply, ToolCall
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
    "check_fits",
    "plain_turn",
]
