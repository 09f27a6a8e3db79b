"""This is the class that `attach` gives a `Llama`. It decides which of two loops serves each call.

A call that needs what only llama-cpp-python's loop has runs there, under our mask. Any other becomes a
request to one of our handlers. Methods stored on the instance would have to point back at it, and that cycle
would keep the weights in memory until the next collection. A class points at nothing.
"""

import inspect
import random
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import wraps
from typing import Any, cast

import numpy as np
from llama_cpp import LLAMA_DEFAULT_SEED, Llama
from llama_cpp.llama_chat_format import guess_chat_format_from_gguf_metadata
from llama_cpp.llama_tokenizer import LlamaTokenizer

from bytegate.chat import CallDelta, Reply, ToolCall
from bytegate.chat.messages import ROLES
from bytegate.hosts.llamacpp import LlamaProcessor, release_callbacks, sampler_of, seed_of
from bytegate.model import Model
from bytegate.runtimes.live_models import vocabulary_of
from bytegate.runtimes.llamacpp.runtime import BorrowedRuntime
from bytegate.serving.errors import Json, invalid
from bytegate.serving.formats.chat import ChatHandler, deltas
from bytegate.serving.formats.completions import CompletionsHandler
from bytegate.serving.handler import Handler, Service, Update, new_id
from bytegate.serving.parameters import KNOWN, OUR_NAMES, meant, read_bias, read_output, read_tools
from bytegate.vocab.table import Table
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import UsageError
from bytegate_grammars.toolcalls.tools import Tool, as_tools, name_of

_CHAT = inspect.signature(Llama.create_chat_completion)
_TEXT = inspect.signature(Llama.create_completion)

_TOOLS = ("tools", "tool_choice", "functions", "function_call")
_HONOURED = {"messages", "prompt", *OUR_NAMES}
_IDLE = {"mirostat_tau", "mirostat_eta"}  # They matter only beside mirostat_mode.
_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0, "repeat_penalty": 1}  # As they are when off.
_PENALTY_WINDOW = 64  # llama-cpp-python's default, and the only one that our loop has.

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
        extras = _take_extras(keywords)
        arguments = _bind(self, _CHAT, args, keywords)
        has_tools = any(arguments[name] not in (None, [], "auto", "none") for name in _TOOLS)
        is_free = arguments["grammar"] is None and arguments["response_format"] in (None, {"type": "text"})
        is_plain = is_free and not (has_tools or extras)
        roles = _roles(arguments["messages"])
        template = _template(self, has_tools or bool(extras) or "tool" in roles or "function" in roles)
        lacking = _lacking(self, _CHAT, arguments)
        if template is None:
            lacking.append("chat_handler" if self.chat_handler else f"chat_format={self.chat_format!r}")
        if is_plain:
            lacking += _lacking_for_plain_chat(self, roles)

        if not lacking:
            options = read_tools(arguments)
            # Calls come in today's form, even for the older `functions`.
            body = _body(self, arguments) | dict.fromkeys(_TOOLS) | options | extras
            if not arguments["logprobs"]:
                body["top_logprobs"] = None
            is_named = arguments["functions"] is not None or isinstance(options.get("tool_choice"), Mapping)
            return _returned(_replies(self, ChatHandler(_service(self, template), body), is_named), arguments)
        if extras:
            raise _conflict(min(extras), lacking)
        if not self.chat_handler:  # A handler may give markers a meaning, such as the place of an image.
            _refuse_markers(self, arguments["messages"], lacking)
        original = super().create_chat_completion
        return original(**arguments) if is_plain else _masked_chat(self, original, arguments, lacking)

    @wraps(Llama.create_completion)
    def create_completion(self, *args: Any, **keywords: Any) -> Any:
        arguments = _bind(self, _TEXT, args, keywords)
        output = read_output(grammar=arguments["grammar"])
        # A handler may have put images in the cache, which no token ids could bring back.
        needs_host = self.chat_handler or _lacking(self, _TEXT, arguments)
        if output is None and (needs_host or arguments["logprobs"] is None):
            return super().create_completion(**arguments)
        if output is not None and needs_host:
            return _masked_completion(self, super().create_completion, arguments, output)
        body = _body(self, arguments) | {"grammar": output, "prompt": arguments["prompt"] or ""}
        if output or not body["stop"]:
            body["stop"] = None
        return _returned(_replies(self, CompletionsHandler(_service(self, None), body)), arguments)

    def __reduce__(self) -> Any:
        plain = vars(type(self)).get("_plain_class", type(self))
        return _blank, (plain,), self.__getstate__()  # type: ignore[no-untyped-call]


def attached_class(plain: type[Llama]) -> Any:
    """Our class for a `Llama`'s own. A subclass's methods come first, and reach ours through `super()`."""
    if issubclass(plain, AttachedLlama):
        return plain
    if plain is Llama:
        return AttachedLlama
    return type(plain.__name__, (plain, AttachedLlama), {"_plain_class": plain})


def _blank(plain: type[Llama]) -> Any:
    return object.__new__(attached_class(plain))


def _take_extras(keywords: Json) -> Json:
    """Takes out the parameters that only our clients have."""
    taken = {name: keywords.pop(name) for name in keywords.keys() - _CHAT.parameters.keys()}
    extras = {name: value for name, value in taken.items() if value is not None}
    for name in extras.keys() - KNOWN:  # The original raises for these too.
        ours = meant(name, sorted(KNOWN))
        fix = f"use {ours}" if ours else "leave it out"
        raise UsageError(f"There is no parameter {name!r}: {fix}.", parameter=name)
    return extras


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
    has_penalty = any(arguments[name] != off for name, off in _PENALTIES.items())
    if has_penalty and llm.last_n_tokens_size != _PENALTY_WINDOW:
        lacking.append("last_n_tokens_size")
    if type(llm.tokenizer_) is not LlamaTokenizer:
        lacking.append("tokenizer")
    if llm.context_params.embeddings:
        lacking.append("embedding=True")
    return lacking


def _lacking_for_plain_chat(llm: Llama, roles: list[Any]) -> list[str]:
    """What else a chat with no constraint would lose in our loop."""
    lacking = ["draft_model"] if llm.draft_model else []
    if llm.cache is not None:
        lacking.append("set_cache")
    return lacking + [f"the role {role!r}" for role in roles if role not in ROLES][:1]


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
    name = body["model"] or str(llm.model_path)
    return body | {"seed": seed, "stream": bool(body["stream"]), "model": name}


def _replies(llm: Llama, handler: Handler, is_named: bool = False) -> Iterator[Json]:
    """Runs our loop. The model holds `llm` weakly, so this holds it for a stream that outlives its caller."""
    for event in handler:
        if handler.parameters.stream:
            yield _in_host_shape(event, is_named)
    if not handler.parameters.stream:
        yield _in_host_shape(handler.whole(), is_named)


def _returned(replies: Iterator[Json], arguments: Json) -> Any:
    """What a method returns: the chunks of a stream, or else the one whole reply."""
    return replies if arguments["stream"] else list(replies)[-1]


def _in_host_shape(reply: Json, is_named: bool) -> Json:
    """Changes a reply or a chunk to llama-cpp-python's shape, which differs a little from today's OpenAI.

    Usage has no details, deltas have every key of a call, and a call asked for by name comes in both forms.
    """
    for key in ("prompt_tokens_details", "completion_tokens_details"):
        reply.get("usage", {}).pop(key, None)
    for choice in reply["choices"]:
        said = _said(choice)
        if "delta" in choice and "role" in said:
            said.pop("content", None)
        for call in said.get("tool_calls", ()):
            call |= {"id": call.get("id"), "type": "function", "function": {"name": None} | call["function"]}
        if is_named and "tool_calls" in said:
            said["function_call"] = dict(said["tool_calls"][0]["function"])
        if is_named and "delta" in choice:
            choice["delta"] = dict.fromkeys(["role", "content", "function_call", "tool_calls"]) | said
    return reply


def _masked_chat(llm: Llama, create: Any, arguments: Json, lacking: list[str]) -> Any:
    """Runs the original `create_chat_completion`, whose handler writes the prompt and passes `grammar` on."""
    output = read_output(response_format=arguments["response_format"], grammar=arguments["grammar"])
    tool, options = None, read_tools(arguments)
    choice = options.get("tool_choice", "auto")
    if isinstance(choice, Mapping):  # Its arguments are the whole reply, so no syntax for calls is needed.
        tool = _named(options.get("tools"), choice)
        output = tool.json
    elif choice == "required" or (options.get("tools") and choice != "none"):
        raise _conflict(f"tool_choice={choice!r}", lacking)
    if output is None:
        return create(**arguments)

    unset = dict.fromkeys(["response_format", "tool_choice", "function_call"])
    messages = _spaced(arguments["messages"], vocabulary_of(llm).table)
    reply = create(**arguments | unset | {"messages": messages, "grammar": output})
    # A user's own handler may drop the grammar, so its reply is checked.
    replies = _checked(reply if arguments["stream"] else [reply], output.parse)
    return _returned(_as_call(replies, tool) if tool else replies, arguments)


def _masked_completion(llm: Llama, create: Any, arguments: Json, output: Constraint[Any]) -> Any:
    """Runs the original `create_completion`, with a logits processor in place of its grammar."""
    processor: LlamaProcessor[Any] = LlamaProcessor(llm, vocabulary_of(llm), output)
    samplers: set[Any] = set()

    def note_sampler(_: object, scores: Any) -> Any:
        samplers.add(sampler_of(llm))
        return scores

    steps = [note_sampler, *(arguments["logits_processor"] or ())]
    if arguments["logit_bias"]:  # Given both a bias and processors, the host applies neither.
        bias = np.zeros(llm.n_vocab(), np.float32)
        for token, amount in read_bias(arguments["logit_bias"], len(bias)).items():
            bias[token] = amount
        steps.append(lambda _, scores: scores + bias)
    arguments.update(logits_processor=processor.extend(steps), logit_bias=None, grammar=None, stop=[])
    if isinstance(arguments["prompt"], str):
        arguments["prompt"] = processor.vocab.table.spaced(arguments["prompt"])
    echoed = arguments["prompt"] if arguments["echo"] and not arguments["stream"] else ""

    def run() -> Iterator[Json]:
        try:
            with processor:
                reply = create(**arguments)
                replies = reply if arguments["stream"] else [reply]
                yield from _checked(replies, lambda text: processor.parse(text.removeprefix(echoed)))
        finally:
            for sampler in samplers:
                release_callbacks(sampler)

    return _returned(run(), arguments)


def _conflict(needing: str, lacking: list[str]) -> UsageError:
    names = " and ".join(lacking)
    fix = f"drop {names}"
    if lacking[-1].startswith("chat_"):
        fix += ", or pass a template to bytegate.load(llm, chat_template=...) and use openai_client()"
    return UsageError(f"{needing} needs bytegate's own loop, which cannot honour {names}: {fix}.")


def _refuse_markers(llm: Llama, messages: Any, lacking: list[str]) -> None:
    """Raises if a message spells a control token, which llama-cpp-python's handlers would read as one."""
    for index, message in enumerate(messages or ()):
        data = _all_text(message).encode(errors="replace")
        read, literal = ({*llm.tokenize(data, add_bos=False, special=each)} for each in (True, False))
        if controls := [token for token in sorted(read - literal) if not llm.detokenize([token])]:
            spelling = llm.detokenize(controls[:1], special=True).decode(errors="replace")
            raise _conflict(f"Keeping {spelling!r} in messages[{index}] as text", lacking)


def _spaced(value: Any, table: Table) -> Any:
    """The messages, with each text as `table.spaced` gives it."""
    if isinstance(value, Mapping):
        return {
            key: _spaced(item, table) if key in ("content", "text") else item for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_spaced(item, table) for item in value]
    return table.spaced(value) if isinstance(value, str) else value


def _all_text(value: Any) -> str:
    """All the strings in a message, with nothing between them, as a template may join its parts."""
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if key != "type"]
    return "".join(map(_all_text, value)) if isinstance(value, list | tuple) else str(value)


def _named(tools: Any, choice: Mapping[str, Any]) -> Tool:
    listed = {tool.name: tool for tool in as_tools(tools)}
    if isinstance(name := name_of(choice), str) and name in listed:
        return listed[name]
    raise invalid("tool_choice", choice, f"name one of the tools, which are {[*listed]}")


def _as_call(replies: Iterable[Json], tool: Tool) -> Iterator[Json]:
    """Turns a whole reply, or the chunks of one, into a call of `tool`. Its text is the arguments."""
    call_id = new_id("call_")
    opening = [CallDelta(0, call_id, tool.name)]
    for reply in replies:
        [choice] = reply["choices"]
        text, is_cut = _text(choice), choice["finish_reason"] == "length"
        if choice["finish_reason"] and not is_cut:
            choice["finish_reason"] = "tool_calls"
        if "message" in choice:
            message = Reply(tool_calls=[ToolCall(call_id, tool.name, {}, text)]).message
            changes = [{"message": choice["message"] | {"content": None} if is_cut else message}]
        elif text:
            calls, opening = [*opening, CallDelta(0, arguments=text)], []
            changes = [{"delta": delta} for delta in deltas(Update(tool_calls=calls))]
        else:
            changes = [{"delta": {"role": choice["delta"].get("role")}}]
        for change in changes:
            yield _in_host_shape(reply | {"choices": [choice | change]}, is_named=True)


def _checked(replies: Iterable[Json], check: Callable[[str], object]) -> Iterator[Json]:
    """Passes on a whole reply, or the chunks of one. `check` gets its text, unless the tokens ran out."""
    texts: dict[int | None, str] = defaultdict(str)
    has_ended = False
    for reply in replies:
        for choice in reply["choices"]:
            texts[choice.get("index")] += _text(choice)
            has_ended |= choice["finish_reason"] is not None
            if choice["finish_reason"] not in (None, "length"):
                check(texts[choice.get("index")])
        yield reply
    if not has_ended:
        check("".join(texts.values()))


def _said(choice: Json) -> Json:
    return choice.get("message") or choice.get("delta") or {}


def _text(choice: Json) -> str:
    return choice.get("text") or _said(choice).get("content") or ""
