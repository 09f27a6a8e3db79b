"""A model's folder: which files hold its tokenizer, and what its configuration adds to them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bytegate.vocab.readers.files import fetch, refusing
from bytegate.vocab.readers.markers import Added, with_added, with_roles
from bytegate.vocab.table import Table
from bytegate_grammars.errors import VocabularyError

_LAYOUTS = [
    ("tokenizer.json",),
    ("tekken.json",),
    ("vocab.json", "merges.txt"),
    ("vocab.bpe", "encoder.json"),
    ("*-vocab.json", "*-merges.txt"),
    ("tokenizer.model*",),
    ("tiktoken.model",),
    ("*.tiktoken",),
    ("spiece.model",),
    ("*.gguf",),
]
_SETTINGS = ["config", "generation_config", "tokenizer_config", "special_tokens_map", "added_tokens"]
_ROLES = ["bos", "eos", "pad", "unk", "sep", "cls", "mask"]
_TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


def download(repo: str, **where: Any) -> Path:
    """The tokenizer and configuration files of a hub model."""
    from huggingface_hub import snapshot_download

    names = [name for layout in _LAYOUTS[:-1] for name in layout]
    names += [f"{name}.json" for name in _SETTINGS] + [*_TEMPLATES.values()]
    nested = [f"*/{name}" for name in names]  # A star also matches folders, which hold other models.
    return Path(snapshot_download(repo, allow_patterns=names, ignore_patterns=nested, **where))


def tokenizer_files(folder: Path) -> list[Path]:
    for layout in _LAYOUTS:
        found = [list(folder.glob(name)) for name in layout]
        # Apart from T5's, transformers' classes renumber the pieces of a spiece.model.
        if layout == ("spiece.model",) and "t5" not in str(
            _settings(folder, "config").get("model_type", "t5")
        ):
            continue
        if all(len(paths) == 1 for paths in found):
            return [paths[0] for paths in found]
    raise VocabularyError(
        f"{folder} has no tokenizer: expected one {', '.join(' with '.join(names) for names in _LAYOUTS)}. "
        "Name the file, or pass the object from transformers.AutoTokenizer.from_pretrained."
    )


def configured(table: Table, folder: Path, size: int | None) -> Table:
    """The table with the folder's added tokens, stop tokens and chat template, at its width or `size`."""
    with refusing(f"The configuration in {folder} cannot be read"):
        model, generation, tokenizer, roles, extra = (_settings(folder, name) for name in _SETTINGS)
        model |= model.get("text_config") or {}
        tokenizer = roles | {key: value for key, value in tokenizer.items() if value is not None}
        added = {token: Added(content, False) for content, token in extra.items()}
        for token, entry in tokenizer.get("added_tokens_decoder", {}).items():
            added[int(token)] = Added(entry["content"], entry.get("special", False))
        table = _with_listed(table, added, folder)

        named = {role: _find(table, tokenizer.get(f"{role}_token")) for role in _ROLES}
        others = (_find(table, entry) for entry in tokenizer.get("additional_special_tokens", ()))
        special = (token for token in (*named.values(), *others) if token is not None)
        table = with_roles(table, {token: table.pieces[token].decode().strip() for token in special})
        table = table.adjusted(size or model.get("vocab_size"), None)

        def role_id(role: str, default: int | None) -> int | None:
            given = (named[role], generation.get(f"{role}_token_id"), model.get(f"{role}_token_id"), default)
            return next((token for token in given if isinstance(token, int)), None)

        stated = generation.get("eos_token_id", model.get("eos_token_id"))
        stops: set[Any] = {*(stated if isinstance(stated, list) else [stated]), named["eos"]} - {None, -1}
        return replace(
            table,
            eos_ids=frozenset(stops) or table.eos_ids,
            eos_id=role_id("eos", stated[0] if isinstance(stated, list) and stated else table.eos_id),
            bos_id=role_id("bos", table.bos_id),
            pad_id=role_id("pad", table.pad_id),
            adds_bos=tokenizer.get("add_bos_token", table.adds_bos),
            chat_template=_template(folder, tokenizer, "default") or table.chat_template,
            tool_template=_template(folder, tokenizer, "tool_use") or table.tool_template,
            role_tokens=table.role_tokens | _role_tokens(tokenizer),
        )


def _settings(folder: Path, name: str) -> dict[str, Any]:
    path = folder / f"{name}.json"
    content = fetch(str(path)).json() if path.exists() else {}
    if not isinstance(content, dict):
        raise VocabularyError(f"{path} is not a JSON object.")
    return content


def _with_listed(table: Table, added: dict[int, Added], folder: Path) -> Table:
    unread = {}
    for token, (content, _) in added.items():
        piece = table.pieces[token] if 0 <= token < len(table) else b""
        if not piece:
            unread[content] = token
        elif piece.strip() != content.encode().strip() and table.tokenize(content) != [token]:
            raise VocabularyError(
                f"{folder} is inconsistent: its configuration gives {content!r} the id {token}, which is "
                f"{piece!r} in {table.name}. Pass the object from transformers.AutoTokenizer instead."
            )
    return replace(with_added(table, added), unread=table.unread | unread)


def _find(table: Table, entry: Any) -> int | None:
    spelling = entry.get("content") if isinstance(entry, dict) else entry
    if not spelling:
        return None
    piece = spelling.encode()
    return table.markers.get(spelling, table.pieces.index(piece) if piece in table.pieces else None)


def _template(folder: Path, tokenizer: dict[str, Any], name: str) -> str | None:
    if (path := folder / _TEMPLATES[name]).exists():
        return path.read_text(encoding="utf-8")
    listed = tokenizer.get("chat_template")
    listed = listed if isinstance(listed, list) else [{"name": "default", "template": listed}]
    template = next((entry["template"] for entry in listed if entry["name"] == name), None)
    return template if isinstance(template, str) else None


def _role_tokens(tokenizer: dict[str, Any]) -> dict[str, str]:
    extra = tokenizer.get("extra_special_tokens")
    entries = tokenizer | (extra if isinstance(extra, dict) else {})
    texts = {key: each.get("content") if isinstance(each, dict) else each for key, each in entries.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}
