"""Finding what a `$ref` points at, within the one document. Nothing is ever fetched."""

from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from bytegate_grammars.json_text import pointer_to

_DATA = {"const", "enum", "default", "examples"}
_NAMED = {"properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas"}
_NO_ADDRESS = "https://schema.invalid/"  # Relative ids need something to be relative to.


class Place(NamedTuple):
    """A part of the document, with the base URI of what encloses it."""

    raw: Any
    pointer: str
    base: str


class References:
    def __init__(self, root: Any) -> None:
        dialect = str(root.get("$schema", "")) if isinstance(root, dict) else ""
        self.ref_hides_siblings = "draft-0" in dialect
        self._id = "id" if "draft-04" in dialect or "draft-03" in dialect else "$id"
        self._old_ids = not dialect
        self.root = Place(root, "", _NO_ADDRESS)

    def base_inside(self, raw: Any, base: str) -> str:
        if not isinstance(raw, dict) or not isinstance(name := raw.get(self._id), str):
            return base
        return base if self.ref_hides_siblings and "$ref" in raw else _join(base, name).partition("#")[0]

    def find(self, reference: str, base: str) -> Place | None:
        address, _, fragment = _join(base, reference).partition("#")
        fragment = unquote(fragment)
        if fragment and not fragment.startswith("/"):
            return self._index.get(f"{address}#{fragment}")
        start = self.root if address == self._root_base else self._index.get(address)
        found = start and self.follow(start, fragment)
        # Many schemas give their parts ids and still point from the root.
        return found or (self.follow(self.root, fragment) if reference.startswith("#") else None)

    def find_dynamic(self, keyword: str, reference: str, base: str) -> Place | None:
        """The target of a `$dynamicRef` or `$recursiveRef`, unless it depends on the way there."""
        first = self.find(reference, base)
        anchor = keyword.replace("Ref", "Anchor")
        name = reference.partition("#")[2] if keyword == "$dynamicRef" else True
        if not first or not isinstance(first.raw, dict) or first.raw.get(anchor) != name:
            return first
        rivals = {place.pointer: place for place in self._index.values() if place.raw.get(anchor) == name}
        for place in rivals.values():
            if self.base_inside(place.raw, place.base) == self._root_base:
                return place
        return first if len(rivals) == 1 else None

    def follow(self, start: Place, pointer: str) -> Place | None:
        raw, found, base = start
        for part in pointer.split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            base = self.base_inside(raw, base)
            if isinstance(raw, dict) and key in raw:
                raw = raw[key]
            elif isinstance(raw, list) and key in map(str, range(len(raw))):
                raw = raw[int(key)]
            else:
                return None
            found += pointer_to(key)
        return Place(raw, found, base)

    @cached_property
    def _root_base(self) -> str:
        return self.base_inside(self.root.raw, self.root.base)

    @cached_property
    def _index(self) -> dict[str, Place]:
        """Every part that has an id or an anchor, by its URI."""
        index = {self._root_base: self.root}
        places = [self.root]
        for place in places:
            raw, pointer, outer = place
            if isinstance(raw, list):
                places += [Place(item, f"{pointer}/{i}", outer) for i, item in enumerate(raw)]
            elif isinstance(raw, dict):
                base = self.base_inside(raw, outer)
                name = raw.get(self._id) or (self._old_ids and raw.get("id"))
                if isinstance(name, str):
                    index.setdefault(_join(outer, name).removesuffix("#"), place)
                for anchor in raw.keys() & {"$anchor", "$dynamicAnchor"}:
                    index.setdefault(f"{base}#{raw[anchor]}", place)
                for key, value in raw.items():
                    if key in _NAMED and isinstance(value, dict):
                        places += [Place(v, pointer + pointer_to(key, k), base) for k, v in value.items()]
                    elif key not in _DATA:
                        places.append(Place(value, pointer + pointer_to(key), base))
        return index


def _join(base: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin drops a base such as a URN.
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference
