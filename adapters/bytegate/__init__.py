"""Make a local language model write only what a type, schema or grammar allows.

person = bytegate.load("model.gguf")("Ana is 31.", Person)
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bytegate.chat import ChatFormat as ChatFormat
    from bytegate.chat import Reply as Reply
    from bytegate.chat import ToolCall as ToolCall
    from bytegate.hosts import llama_sampler as llama_sampler
    from bytegate.hosts import logits_processor as logits_processor
    from bytegate.labelled.evaluation import Report as Report
    from bytegate.labelled.nearest import nearest as nearest
    from bytegate.labelled.table import table as table
    from bytegate.matching.matcher import Matcher as Matcher
    from bytegate.matching.matcher import apply_masks as apply_masks
    from bytegate.matching.matcher import bitmasks as bitmasks
    from bytegate.matching.vocabulary import Vocabulary as Vocabulary
    from bytegate.model import Model as Model
    from bytegate.model import load as load
    from bytegate.requests.results import Chunk as Chunk
    from bytegate.requests.results import Result as Result
    from bytegate.serving import asgi_app as asgi_app
    from bytegate.serving import async_openai_client as async_openai_client
    from bytegate.serving import attach as attach
    from bytegate.serving import openai_client as openai_client
    from bytegate.vocab.table import TokenKind as TokenKind
    from bytegate_grammars.constraint import Constraint as Constraint
    from bytegate_grammars.errors import BytegateError as BytegateError
    from bytegate_grammars.errors import ConstraintError as ConstraintError
    from bytegate_grammars.errors import GenerationError as GenerationError
    from bytegate_grammars.errors import PromptTooLong as PromptTooLong
    from bytegate_grammars.errors import Repeating as Repeating
    from bytegate_grammars.errors import TokenRejected as TokenRejected
    from bytegate_grammars.errors import TooManyTurns as TooManyTurns
    from bytegate_grammars.errors import Truncated as Truncated
    from bytegate_grammars.errors import UsageError as UsageError
    from bytegate_grammars.errors import VocabularyError as VocabularyError
    from bytegate_grammars.gbnf import gbnf as gbnf
    from bytegate_grammars.lark import lark as lark
    from bytegate_grammars.quotes import Quote as Quote
    from bytegate_grammars.quotes import Quoted as Quoted
    from bytegate_grammars.stock import stock as stock
    from bytegate_grammars.text import choice as choice
    from bytegate_grammars.text import regex as regex
    from bytegate_grammars.types import json_schema as json_schema
else:
    # A name's module is imported when the name is first used, so `import bytegate` costs next to nothing.
    _NAMES = {
        "bytegate.chat": "ChatFormat Reply ToolCall",
        "bytegate.matching.matcher": "Matcher apply_masks bitmasks",
        "bytegate.labelled.evaluation": "Report",
        "bytegate.labelled.nearest": "nearest",
        "bytegate.labelled.table": "table",
        "bytegate.model": "Model load",
        "bytegate.requests.results": "Chunk Result",
        "bytegate.serving": "asgi_app async_openai_client attach openai_client",
        "bytegate.hosts": "llama_sampler logits_processor",
        "bytegate.vocab.table": "TokenKind",
        "bytegate.matching.vocabulary": "Vocabulary",
        "bytegate_grammars.constraint": "Constraint",
        "bytegate_grammars.errors": "BytegateError ConstraintError GenerationError PromptTooLong "
        "Repeating TokenRejected TooManyTurns Truncated UsageError VocabularyError",
        "bytegate_grammars.gbnf": "gbnf",
        "bytegate_grammars.lark": "lark",
        "bytegate_grammars.types": "json_schema",
        "bytegate_grammars.quotes": "Quote Quoted",
        "bytegate_grammars.stock": "stock",
        "bytegate_grammars.text": "choice regex",
    }
    _HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'bytegate' has no attribute {name!r}")
        globals()[name] = getattr(import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__():
        return __all__
