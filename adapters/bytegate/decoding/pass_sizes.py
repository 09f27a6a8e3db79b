"""How many tokens of each sequence the next pass reads, and which guesses ride along."""

import heapq
from collections.abc import Callable, Mapping

from bytegate.decoding.runtime import PassCosts, Runtime
from bytegate.decoding.task import Guess

_CROWD = 8
_SAVED = 0.8  # Of a pass, by a row that is there already: the pass would have checked guesses of its own.


def share_pass(wanted: Mapping[int, int], runtime: Runtime) -> dict[int, int]:
    """Tokens by slot. Short feeds go first, so that a long prompt stalls no output."""
    sizes = dict(wanted)
    if len(sizes) >= _CROWD and runtime.wants_even_passes:
        # Prompts go apart, and forced text a token at a time. The pass is full enough without.
        sizes = {slot: size for slot, size in sizes.items() if size > _CROWD} or dict.fromkeys(sizes, 1)
    room = runtime.n_batch
    if sum(sizes.values()) >= 2 * runtime.full_speed:  # A shorter rest would be a slow pass of its own.
        room = min(room, max(runtime.full_speed, len(sizes)))  # A larger one would hold up new requests.
    short = room // 4
    for slot in sorted(sizes, key=lambda slot: min(sizes[slot], short)):
        sizes[slot] = min(sizes[slot], room)
        room -= sizes[slot]
    return {slot: size for slot, size in sizes.items() if size}


def choose_guesses(
    guessers: Mapping[int, Callable[[], list[Guess]]], tokens: int, room: int, costs: PassCosts
) -> dict[int, list[Guess]]:
    """By slot, those that are likely to save more than they add to a pass of `tokens`."""
    if not 0 < len(guessers) < _CROWD:
        return {}
    count = len(guessers)
    saved, usual = _SAVED * costs.of(count, count) / count, costs.token
    streams = [[(slot, guess) for guess in guess()] for slot, guess in guessers.items()]
    offered = list(heapq.merge(*streams, key=lambda pair: -pair[1].odds))[:room]
    # Any token will do to fill a group, if that is cheaper than leaving it short.
    filler = (offered[-1][0] if offered else next(iter(guessers)), Guess(0, 0, False, False))
    gain, rows, best = 0.0, count, (-costs.of(tokens, count), 0)
    for taken, (_, guess) in enumerate([*offered, filler, filler][:room], 1):
        gain, rows = gain + guess.odds * (saved if guess.saves_pass else usual), rows + guess.needs_logits
        if (net := gain - costs.of(tokens + taken, rows)) > best[0]:
            best = net, taken
    chosen: dict[int, list[Guess]] = {}
    for slot, guess in [*offered, filler, filler][: best[1]]:
        chosen.setdefault(slot, []).append(guess)
    return chosen
