"""What goes into the next pass: which requests, how many tokens of each sequence, and which drafts.

Requests take turns as wholes, however many sequences they have. Those of like weight share every pass. A far
heavier one would slow the others' every token, so after each pass that it is in, it sits out for as long as
that took. The light ones then have half of the time at least.
"""

import heapq
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from bytegate.decoding.runtime import PassCosts, Runtime
from bytegate.decoding.task import DraftToken, Task

_HEAVY = 4  # Times the weight of all lighter requests together. Below that, sharing a pass gains more.
_DOUBLING_CONTEXT = 1500  # Tokens. After as many, attention doubles what a small model's next token costs.
_TOKEN_SECONDS = 0.005  # About what a token costs on a CPU, to weigh a slow grammar's time in tokens.
_CROWD = 8  # Sequences. As many keep a pass busy without drafts.
_SAVED = 0.8  # Of a pass, by a row that is there already: that pass would have checked a draft of its own.
_PADDING = DraftToken(0, odds=0, saves_pass=False, needs_logits=False)


@dataclass(eq=False, slots=True)
class Group:
    """The tasks of one request."""

    tasks: dict[Task, bool] = field(default_factory=dict)  # Oldest first; True if a full cache put it out.
    own_seconds: float = 0  # What their own code took in their last step.
    rests_until: float = 0  # By `time.monotonic`. It binds only beside much lighter requests.


def weight(tokens: int, context: int) -> float:
    """What reading `tokens` more of a sequence costs, in tokens at the start of one."""
    return tokens * (1 + context / _DOUBLING_CONTEXT)


def sitting_out(unread: Mapping[Group, float]) -> set[Group]:
    """The requests that the next pass leaves out, given the weight of what each has to read."""
    weights = {group: tokens + group.own_seconds / _TOKEN_SECONDS for group, tokens in unread.items()}
    lightest_first = sorted(weights, key=weights.__getitem__)
    lighter = 0.0
    for index, group in enumerate(lightest_first):
        if lighter and weights[group] > _HEAVY * lighter:
            return {heavy for heavy in lightest_first[index:] if time.monotonic() < heavy.rests_until}
        lighter += weights[group]
    return set()


def share_pass(wanted: Mapping[int, int], runtime: Runtime) -> dict[int, int]:
    """How many tokens each slot gets. Short feeds go first, so that a long prompt stalls no output."""
    sizes = dict(wanted)
    if len(sizes) >= _CROWD and runtime.wants_even_passes:
        # Prompts go apart, and forced text a token at a time. The pass is full enough without.
        sizes = {slot: size for slot, size in sizes.items() if size > _CROWD} or dict.fromkeys(sizes, 1)
    room, total = runtime.n_batch, sum(sizes.values())
    if total >= 2 * runtime.full_speed:  # A shorter rest would be a slow pass of its own.
        room = min(room, max(runtime.full_speed, len(sizes)))  # A larger pass would hold up new requests.
    if total <= room:
        return sizes
    short = room // 4
    for slot in sorted(sizes, key=lambda slot: min(sizes[slot], short)):
        sizes[slot] = min(sizes[slot], room)
        room -= sizes[slot]
    return {slot: size for slot, size in sizes.items() if size}


def choose_drafts(
    drafters: Mapping[int, Callable[[], list[DraftToken]]],
    tokens: int,
    room: int,
    costs: PassCosts,
    context: int = 0,
) -> dict[int, list[DraftToken]]:
    """For each slot, as much of its draft as is likely to save more than it adds to a pass of `tokens`.

    `costs` are those of an empty cache, and `context` is the length of the sequences.
    """
    count = len(drafters)
    if not 0 < count < _CROWD:
        return {}
    drafts = [[(slot, token) for token in draft()] for slot, draft in drafters.items()]
    offered = list(heapq.merge(*drafts, key=lambda pair: -pair[1].odds))
    # A kernel that takes four tokens at once may be quicker for four than for two, and any token will do.
    last_slot = offered[-1][0] if offered else next(iter(drafters))
    offered = [*offered, (last_slot, _PADDING), (last_slot, _PADDING)][:room]

    saved_pass = _SAVED * costs.of(count, count) / count
    # A right token would have attended to the context later anyway, so only a wrong one loses that time.
    attention = costs.token * (weight(1, context) - 1)
    gain, rows = 0.0, count
    best_size, best_net = 0, -costs.of(tokens, count)
    for size, (_, token) in enumerate(offered, 1):
        gain += token.odds * (saved_pass if token.saves_pass else costs.token)
        gain -= (1 - token.odds) * attention
        rows += token.needs_logits
        net = gain - costs.of(tokens + size, rows)
        if net > best_net:
            best_size, best_net = size, net
    chosen: dict[int, list[DraftToken]] = {}
    for slot, token in offered[:best_size]:
        chosen.setdefault(slot, []).append(token)
    return chosen
