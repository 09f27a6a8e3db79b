"""Stop strings, found in text that arrives in pieces."""

from collections.abc import Sequence


class Stops:
    """Passes text on up to the first stop string to be completed, however the text is split.

    With the stop "ab", feeding "xa" gives "x", and then "c" gives "ac" while "b" gives "".
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.hit = False
        self._stops = stops
        self._held = ""

    def feed(self, text: str) -> str:
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.hit = True
            return text[: min(found)[1]]
        safe = min(_start_of_unfinished(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        """What was held back. From now on all text passes."""
        held, self._held, self._stops = self._held, "", ()
        return held


def _start_of_unfinished(text: str, stop: str) -> int:
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
