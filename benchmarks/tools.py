"""How long 100 tools take, from their dicts to a matcher, on a first turn and on later ones.

The vocabulary is SmolLM2's, with the tags of each template added as markers.
"""

import itertools

import bytegate
from convert_model import cached_gguf
from templates import FOLDER, TAGS
from timing import print_table, race, spread

TEMPLATES = {"JSON": "Qwen-Qwen3-0.6B", "tags": "Qwen3-Coder", "own notation": "google-gemma-4-31B-it"}
_serial = itertools.count()


def new_tools(count=100):
    """Tools of five parameters that no cache has seen, each unlike the others."""
    tools = []
    for n in itertools.islice(_serial, count):
        properties = {
            f"query_{n}": {"type": "string", "description": "What to look for."},
            f"limit_{n}": {"type": "integer", "minimum": 1, "maximum": 10 * (1 + n % 10)},
            f"order_{n}": {"type": "string", "enum": ["newest", "oldest", f"score_{n}"]},
            f"tags_{n}": {"type": "array", "items": {"type": "string"}},
            f"exact_{n}": {"type": "boolean"},
        }
        parameters = {"type": "object", "properties": properties, "required": [f"query_{n}"]}
        function = {"name": f"search_{n}", "description": "Searches one index.", "parameters": parameters}
        tools.append({"type": "function", "function": function})
    return tools


def row(label, source, base):
    tags = [tag for tag in sorted(set(TAGS.findall(source))) if base.marker_id(tag) is None]
    markers = [*base.markers.values(), *range(len(base), len(base) + len(tags))]
    vocab = bytegate.Vocabulary.from_tokens(
        [*base, *map(str.encode, tags)], eos=base.eos_ids, control=markers
    )
    chat = bytegate.ChatFormat(source, vocab if tags else base)
    fresh, same = [new_tools() for _ in range(9)], new_tools()

    def compile_tools(tools):
        return chat.vocab.matcher(chat.constraint(tools=tools))

    compile_tools(same)
    seconds = race(
        {"first": lambda: compile_tools(fresh.pop()), "later": lambda: compile_tools(same)}, len(fresh)
    )
    return label, *map(spread, seconds.values())


def main():
    base = bytegate.Vocabulary.load(cached_gguf())
    sources = {"fallback (SmolLM2)": base.chat_template}
    for label, name in TEMPLATES.items() if FOLDER.is_dir() else ():
        sources[f"{label} ({name})"] = (FOLDER / f"{name}.jinja").read_text()
    rows = (row(label, source, base) for label, source in sources.items())
    print_table("Compiling 100 tools", ["Syntax", "First turn", "Later turns"], rows)


if __name__ == "__main__":
    main()
