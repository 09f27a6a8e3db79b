"""A constraint on llama-cpp-python's own loop, for calls that need what only that loop has."""

import secrets
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

import numpy as np
from llama_cpp import Llama

from bytegate.chat import CallDelta, Delta, Reply, ToolCall
from bytegate.hosts.llama_processor import LlamaProcessor
from bytegate.runtimes.live_models import vocabulary_of
from bytegate.runtimes.llamacpp.internals import release_callbacks, sampler_of
from bytegate.serving.attached.variants import as_llama_chat
from bytegate.serving.constraints import read_output
from bytegate.serving.errors import Json, invalid
from bytegate.serving.formats.chat import deltas
from bytegate.serving.parameters import read_bias, read_tools
from bytegate.vocab.table import Table
from bytegate_grammars.constraint import Constraint
from bytegate_grammars.errors import UsageError
from bytegate_grammars.toolcalls.tools import Tool, as_tools

Check = Callable[[str], object]


def chat(llm: Llama, create: Callable[..., Any], arguments: Json, lacking: list[str]) -> Any:
    """Runs the original `create_chat_completion`, whose handler writes the prompt and passes `grammar` on."""
    output = read_output(response_format=arguments["response_format"], grammar=arguments["grammar"])
    tool, options = None, read_tools(arguments)
    choice = options.get("tool_choice", "auto")
    if isinstance(choice, Mapping):  # Its arguments are the whole reply, so no syntax for calls is needed.
        tool = _named(options.get("tools"), choice)
        output = tool.json
    elif choice == "required" or (options.get("tools") and choice != "none"):
        raise conflict(f"tool_choice={choice!r}", lacking)
    if output is None:
        return create(**arguments)

    unset = dict.fromkeys(["response_format", "tool_choice", "function_call"])
    arguments = arguments | {"messages": _spaced(arguments["messages"], vocabulary_of(llm).table)}
    reply = create(**arguments | unset | {"grammar": output})
    # A user's own handler may drop the grammar, so its reply is checked.
    if arguments["stream"]:
        chunks = _checked_chunks(reply, output.parse)
        return _as_call_chunks(chunks, tool) if tool else chunks
    return _as_call(_checked(reply, output.parse), tool) if tool else _checked(reply, output.parse)


def complete(llm: Llama, create: Callable[..., Any], arguments: Json, output: Constraint[Any]) -> Any:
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
    ours: Json = {
        "logits_processor": processor.extend(steps),
        "logit_bias": None,
        "grammar": None,
        "stop": [],
    }
    if isinstance(arguments["prompt"], str):
        ours["prompt"] = processor.vocab.table.spaced(arguments["prompt"])
    echoed = (arguments | ours)["prompt"] if arguments["echo"] else ""

    def run() -> Generator[Json, None, None]:
        try:
            with processor:
                reply = create(**arguments | ours)
                if arguments["stream"]:
                    yield from _checked_chunks(reply, processor.parse)
                else:
                    yield _checked(reply, lambda text: processor.parse(text.removeprefix(echoed)))
        finally:
            for sampler in samplers:
                release_callbacks(sampler)

    return run() if arguments["stream"] else [*run()].pop()


def conflict(needing: str, lacking: list[str]) -> UsageError:
    names = " and ".join(lacking)
    fix = f"drop {names}"
    if lacking[-1].startswith("chat_"):
        fix += ", or pass a template to bytegate.load(llm, chat_template=...) and use openai_client()"
    return UsageError(f"{needing} needs bytegate's own loop, which cannot honour {names}: {fix}.")


def refuse_markers(llm: Llama, messages: Any, lacking: list[str]) -> None:
    """The host's handlers would read a control token where a message spells one."""
    for index, message in enumerate(messages or ()):
        data = _all_text(message).encode(errors="replace")
        read, literal = ({*llm.tokenize(data, add_bos=False, special=each)} for each in (True, False))
        if controls := [token for token in sorted(read - literal) if not llm.detokenize([token])]:
            spelling = llm.detokenize(controls[:1], special=True).decode(errors="replace")
            raise conflict(f"Keeping {spelling!r} in messages[{index}] as text", lacking)


def _spaced(value: Any, table: Table) -> Any:
    if isinstance(value, Mapping):
        return {
            key: _spaced(item, table) if key in ("content", "text") else item for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_spaced(item, table) for item in value]
    return table.spaced(value) if isinstance(value, str) else value


def _all_text(value: Any) -> str:
    """With no keys or types between them, as a template may join a message's parts."""
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if key != "type"]
    return "".join(map(_all_text, value)) if isinstance(value, list | tuple) else str(value)


def _named(tools: Any, choice: Mapping[str, Any]) -> Tool:
    listed = {tool.name: tool for tool in as_tools(tools)}
    match choice:
        case {"function": {"name": str(name)}} if name in listed:
            return listed[name]
    raise invalid("tool_choice", choice, f"name one of the tools, which are {[*listed]}")


def _as_call(response: Json, tool: Tool) -> Json:
    for choice in response["choices"]:
        text, choice["message"]["content"] = _text(choice), None
        if choice["finish_reason"] != "length":
            call = ToolCall(f"call_{secrets.token_hex(12)}", tool.name, {}, text)
            choice |= {"message": Reply(tool_calls=[call]).message, "finish_reason": "tool_calls"}
    return as_llama_chat(response, is_named=True)


def _as_call_chunks(chunks: Iterable[Json], tool: Tool) -> Generator[Json, None, None]:
    opening = [CallDelta(0, f"call_{secrets.token_hex(12)}", tool.name)]
    for chunk in chunks:
        [choice] = chunk["choices"]
        reason = "tool_calls" if choice["finish_reason"] == "stop" else choice["finish_reason"]
        said = [{"role": choice["delta"].get("role")}]
        if text := _text(choice):
            said, opening = [*deltas(Delta(tool_calls=[*opening, CallDelta(0, arguments=text)]))], []
        for delta in said:
            yield as_llama_chat(
                chunk | {"choices": [choice | {"delta": delta, "finish_reason": reason}]}, True
            )


def _checked(response: Json, check: Check) -> Json:
    """The response, unless it claims to be finished and `check` refuses its text."""
    for choice in response["choices"]:
        if choice["finish_reason"] != "length":
            check(_text(choice))
    return response


def _checked_chunks(chunks: Iterable[Json], check: Check) -> Generator[Json, None, None]:
    texts, ended = [], False
    for chunk in chunks:
        for choice in chunk["choices"]:
            texts.append(_text(choice))
            ended = ended or choice["finish_reason"] is not None
            if choice["finish_reason"] not in (None, "length"):
                check("".join(texts))
        yield chunk
    if not ended:
        check("".join(texts))


def _text(choice: Json) -> str:
    said = choice.get("message") or choice.get("delta") or {}
    return choice.get("text") or said.get("content") or ""
