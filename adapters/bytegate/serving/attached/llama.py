"""The class that `attach` gives a `Llama`. It decides which loop serves each call.

Methods stored on the instance would have to point back at it, and that cycle would keep the weights in
memory until the next collection. A class points at nothing.
"""

import inspect
import random
import weakref
from collections.abc import Iterator, Mapping
from functools import wraps
from typing import Any, cast

from llama_cpp import LLAMA_DEFAULT_SEED, Llama
from llama_cpp.llama_chat_format import guess_chat_format_from_gguf_metadata
from llama_cpp.llama_tokenizer import LlamaTokenizer

from bytegate.chat.messages import ROLES
from bytegate.model import Model
from bytegate.runtimes.live_models import vocabulary_of
from bytegate.runtimes.llamacpp.internals import seed_of
from bytegate.runtimes.llamacpp.runtime import BorrowedRuntime
from bytegate.serving.attached import host_loop
from bytegate.serving.attached.variants import as_llama_chat, as_llama_text
from bytegate.serving.constraints import read_output
from bytegate.serving.errors import Json
from bytegate.serving.formats.chat import ChatHandler
from bytegate.serving.formats.completions import CompletionsHandler
from bytegate.serving.handler import Handler
from bytegate.serving.names import KNOWN, meant
from bytegate.serving.parameters import Service, read_tools
from bytegate_grammars.errors import UsageError

_CHAT = inspect.signature(Llama.create_chat_completion)
_TEXT = inspect.signature(Llama.create_completion)

_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0, "repeat_penalty": 1}
_TOOLS = ("tools", "tool_choice", "functions", "function_call")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", *_PENALTIES)
_HONOURED = {
    "messages",
    "response_format",
    "grammar",
    "model",
    "max_tokens",
    "stop",
    "stream",
    "logprobs",
    "top_logprobs",
    *_TOOLS,
    *_SAMPLING,
}
_IDLE = {"prompt", "mirostat_tau", "mirostat_eta"}  # Or they matter only beside another.

# A named format knows nothing of tools. The file's template stands in for it if they mark turns alike.
_TURN_MARKS = {
    "chatml": "<|im_start|>",
    "chatml-function-calling": "<|im_start|>",
    "qwen": "<|im_start|>",
    "llama-2": "[INST]",
    "llama-3": "<|start_header_id|>",
    "mistral-instruct": "[INST]",
    "gemma": "<start_of_turn>",
}


class AttachedLlama(Llama):
    @wraps(Llama.create_chat_completion)
    def create_chat_completion(self, *args: Any, **keywords: Any) -> Any:
        extras = {name: keywords.pop(name) for name in keywords.keys() - _CHAT.parameters.keys()}
        extras = {name: value for name, value in extras.items() if value is not None}
        for name in extras.keys() - KNOWN:  # The original raises for these too.
            fix = f"use {ours}" if (ours := meant(name, sorted(KNOWN))) else "leave it out"
            raise UsageError(f"There is no parameter {name!r}: {fix}.", parameter=name)
        arguments = _bind(self, _CHAT, args, keywords)
        tools = [name for name in _TOOLS if arguments[name] not in (None, [], "auto", "none")]
        free = arguments["grammar"] is None and arguments["response_format"] in (None, {"type": "text"})
        plain = free and not tools and not extras
        roles = _roles(arguments["messages"])
        template = _template(self, bool(tools or extras) or "tool" in roles or "function" in roles)
        lacking = _lacking(self, _CHAT, arguments)
        if template is None:
            lacking.append("chat_handler" if self.chat_handler else f"chat_format={self.chat_format!r}")
        if plain:
            lacking += ["draft_model"] * bool(self.draft_model) + ["set_cache"] * (self.cache is not None)
            lacking += [f"the role {role!r}" for role in roles if role not in ROLES][:1]

        if not lacking:
            odds = {} if arguments["logprobs"] else {"top_logprobs": None}
            options = read_tools(arguments)
            # Calls come in today's form, even for the older `functions`.
            body = _body(self, arguments) | dict.fromkeys(_TOOLS) | options | odds | extras
            handler = ChatHandler(_service(self, template), body)
            is_named = arguments["functions"] is not None or isinstance(options.get("tool_choice"), Mapping)
            replies = (as_llama_chat(reply, is_named) for reply in _keeping(self, handler))
            return replies if arguments["stream"] else [*replies].pop()
        if extras:
            raise host_loop.conflict(min(extras), lacking)
        if not self.chat_handler:  # A handler may give markers a meaning, such as the place of an image.
            host_loop.refuse_markers(self, arguments["messages"], lacking)
        original = super().create_chat_completion
        return original(**arguments) if plain else host_loop.chat(self, original, arguments, lacking)

    @wraps(Llama.create_completion)
    def create_completion(self, *args: Any, **keywords: Any) -> Any:
        arguments = _bind(self, _TEXT, args, keywords)
        output = read_output(grammar=arguments["grammar"])
        # A handler may have put images in the cache, which no token ids could bring back.
        needs_host = self.chat_handler or _lacking(self, _TEXT, arguments)
        if output is None and (needs_host or arguments["logprobs"] is None):
            return super().create_completion(**arguments)
        if output is not None and needs_host:
            return host_loop.complete(self, super().create_completion, arguments, output)
        body = _body(self, arguments) | {"grammar": output, "prompt": arguments["prompt"] or ""}
        body["stop"] = None if output else body["stop"] or None
        handler = CompletionsHandler(_service(self, None), body)
        replies = (as_llama_text(reply) for reply in _keeping(self, handler))
        return replies if arguments["stream"] else [*replies].pop()

    def __reduce__(self) -> Any:
        return _blank, (vars(type(self)).get("_plain_class", type(self)),), self.__getstate__()  # type: ignore[no-untyped-call]


def attached_class(plain: type[Llama]) -> Any:
    """A subclass's own methods come first, and reach ours through `super()`."""
    if issubclass(plain, AttachedLlama):
        return plain
    return (
        AttachedLlama
        if plain is Llama
        else type(plain.__name__, (plain, AttachedLlama), {"_plain_class": plain})
    )


def _blank(plain: type[Llama]) -> Any:
    return object.__new__(attached_class(plain))


def _bind(llm: Llama, signature: inspect.Signature, args: tuple[Any, ...], keywords: Json) -> Json:
    if llm.model is None:
        raise UsageError("This Llama is closed: open it again.")
    bound = signature.bind(None, *args, **keywords)
    bound.apply_defaults()
    del bound.arguments["self"]
    return bound.arguments


def _lacking(llm: Llama, signature: inspect.Signature, arguments: Json) -> list[str]:
    """What this call asks for that only llama-cpp-python's loop has."""
    lacking = [
        name
        for name, value in arguments.items()
        if name not in _HONOURED and name not in _IDLE
        if value is not False and value not in (None, [], signature.parameters[name].default)
    ]
    if llm.last_n_tokens_size != 64 and any(arguments[name] != off for name, off in _PENALTIES.items()):
        lacking.append("last_n_tokens_size")
    if type(llm.tokenizer_) is not LlamaTokenizer:
        lacking.append("tokenizer")
    if llm.context_params.embeddings:
        lacking.append("embedding=True")
    return lacking


def _template(llm: Llama, for_tools: bool) -> str | None:
    """The Jinja template that `llm` chats in, if it is one of the file's."""
    if llm.chat_handler:
        return None
    name, default = llm.chat_format or "", llm.metadata.get("tokenizer.chat_template")
    alike = for_tools and name in _TURN_MARKS and _TURN_MARKS[name] in (default or "")
    if alike or name in ("chat_template.default", guess_chat_format_from_gguf_metadata(llm.metadata)):
        return default
    return llm.metadata.get(f"tokenizer.{name}") if name.startswith("chat_template.") else None


def _roles(messages: Any) -> list[Any]:
    return [m.get("role") for m in messages if isinstance(m, Mapping)] if isinstance(messages, list) else []


def _service(llm: Llama, template: str | None) -> Service:
    template = template or llm.metadata.get("tokenizer.chat_template")
    models: dict[str | None, Model] = vars(llm).setdefault("_bytegate_models", {})
    if template not in models:
        runtime = BorrowedRuntime(cast(Llama, weakref.proxy(llm)))
        models.setdefault(template, Model(runtime, vocabulary_of(llm), template))
    return Service(models[template])


def _body(llm: Llama, arguments: Json) -> Json:
    """The request, with llama-cpp-python's ways to say "none" and "random" put in ours."""
    body = {name: arguments[name] for name in arguments.keys() & _HONOURED}
    body = {name: value.item() if hasattr(value, "dtype") else value for name, value in body.items()}
    seed = random.Random(seed_of(llm)).randint(0, 2**32) if body["seed"] is None else body["seed"]
    if isinstance(seed, int):
        llm.set_seed(seed)  # As there, each call's seed follows from the last.
        seed = None if seed % 2**32 == LLAMA_DEFAULT_SEED else seed
    for name in ("max_tokens", "top_k"):
        if isinstance(body[name], int) and body[name] <= 0:
            body[name] = None
    if isinstance(body["temperature"], int | float) and body["temperature"] < 0:
        body |= {"temperature": 1, "top_k": None, "top_p": None, "min_p": None}
    return body | {
        "seed": seed,
        "stream": bool(body["stream"]),
        "model": body["model"] or str(llm.model_path),
    }


def _keeping(llm: Llama, handler: Handler) -> Iterator[Json]:
    """The model holds `llm` weakly, so a stream that outlives its caller's name for it must hold it."""
    yield from handler
