"""Models whose logits are a function of their tokens, for cases that a small real model cannot reach."""

import json
from bisect import bisect_right
from contextlib import nullcontext
from functools import cache
from itertools import accumulate

import numpy as np

import bytegate
from bytegate.decoding.runtime import CacheFull, Checkpoints, PassCosts
from bytegate_grammars.constraint import FREE_TEXT
from support import byte_vocab

# What passes cost on an accelerator, on a CPU that takes four tokens at once, and on one that gains nothing.
CHEAP = PassCosts([1 + 0.02 * more for more in range(8)], 0.02, [0.01 * more for more in range(8)])
FOURS = PassCosts([1, 1.6, 2.2, 1.45, 2.05, 2.65, 3.25, 2.5], 0.26, [0.1 * more for more in range(8)])
DEAR = PassCosts(range(1, 9), 1, FOURS.rows)


class ScriptedRuntime:
    """Keeps the rules of a real cache, and a record of its passes."""

    def __init__(
        self,
        score,
        n_ctx=4096,
        n_batch=512,
        n_slots=4,
        can_trim=True,
        even=False,
        costs=None,
        full_speed=None,
    ):
        self.n_ctx, self.n_batch, self.n_slots, self.can_trim = n_ctx, n_batch, n_slots, can_trim
        self.wants_even_passes, self.costs, self.packs = even, costs, True
        self.full_speed = full_speed or n_batch
        self.needs_checkpoints, self.checkpoints = not can_trim, [Checkpoints()] * n_slots
        self.score = score
        self.slots = [[] for _ in range(n_slots)]
        self.passes, self.closed = [], False

    def using(self):
        return nullcontext()

    def pass_costs(self):
        return self.costs

    def held(self, slot):
        return self.slots[slot]

    def resumable(self, slot, length):
        if self.can_trim or length >= len(self.slots[slot]):
            return length
        return max(self.checkpoints[slot].upto(length), default=0)

    def trim(self, slot, length):
        del self.slots[slot][self.resumable(slot, length) :]
        self.checkpoints[slot] = self.checkpoints[slot].upto(length)

    def copy(self, source, target, length):
        self.slots[target], self.checkpoints[target] = self.slots[source].copy(), self.checkpoints[source]
        self.trim(target, length)

    def checkpoint(self, slot):
        self.checkpoints[slot] = self.checkpoints[slot].adding(len(self.slots[slot]), None)

    def forward(self, feeds):
        size = sum(len(feed.tokens) for feed in feeds)
        assert 0 < size <= self.n_batch
        if size + sum(map(len, self.slots)) > self.n_ctx:
            raise CacheFull
        self.passes.append(feeds)
        outputs = []
        for slot, tokens, wanted in feeds:
            rows = []
            for index, token in enumerate(tokens):
                self.slots[slot].append(token)
                if index in wanted:
                    rows.append(self.score(self.slots[slot]))
            outputs.append(np.array(rows, np.float32))
        return outputs

    def close(self):
        self.closed = True


def scripted_model(score, vocab=None, chat_template=None, **options):
    """`score(ids)` gives the logits that follow `ids`. The runtime is `model.runtime`."""
    runtime = ScriptedRuntime(score, **options)
    model = bytegate.Model(runtime, vocab or byte_vocab(), chat_template)
    model.runtime = runtime
    return model


def random_model(seed, vocab=None, bias=0, **options):
    """Its logits are noise, the same after the same tokens, and never sure of one."""
    vocab = vocab or byte_vocab()

    def score(ids):
        return (np.random.default_rng([seed, len(ids), *ids[-4:]]).gumbel(size=len(vocab)) + bias) / 4

    return scripted_model(score, vocab, **options)


def preferring(text, vocab=None, **options):
    """Always ranks the tokens of `text` first, in that order."""
    vocab = vocab or byte_vocab()
    logits = np.zeros(len(vocab))
    for rank, token in enumerate(reversed(vocab.encode(text, special=True))):
        logits[token] = 10 + rank
    return scripted_model(lambda ids: logits, vocab, **options)


def saying(text, vocab=None, chat_template=None, **options):
    """Wants to write `text`, markers read, after any prompt, and then to stop."""
    vocab = vocab or byte_vocab()
    wanted = vocab.decode_bytes(vocab.encode(text, special=True), special=True)

    def score(ids):
        so_far = vocab.decode_bytes(ids[-len(wanted) - 1 :], special=True)
        rest = wanted[next(n for n in range(len(wanted), -1, -1) if so_far.endswith(wanted[:n])) :]
        logits = np.array([10.0 + len(piece) if piece and rest.startswith(piece) else 0 for piece in vocab])
        logits[min(vocab.eos_ids)] += 5
        return logits

    return scripted_model(score, vocab, chat_template, **options)


def meaning(text, vocab, **options):
    """Wants to write `text`, which may be no JSON, and keeps its place though escapes are written for it."""
    wanted, opening = text.encode(), vocab.marker_id("<|im_start|>")

    def score(ids):
        written = vocab.decode_bytes(ids[len(ids) - ids[::-1].index(opening) :]).removeprefix(b"assistant\n")
        if written == b'{"answer":':
            return np.where(np.arange(len(vocab)) == vocab.encode(f" {text}")[0], 30.0, 0)
        at, index, written = 0, 0, written.removeprefix(b'{"answer": ')
        while index < len(written):
            escaped = json.dumps(wanted[at : at + 1].decode("latin-1"))[1:-1].encode()
            is_escaped = len(escaped) == 2 and written[index:].startswith(escaped)
            if is_escaped or written[index : index + 1] == wanted[at : at + 1]:
                at += 1
            elif written[index:] == b"\\" or (written[index : index + 2] == b'\\"' and at):
                index += 1  # An escape that is under way, or a mark that was put in for it.
            index += 1 + is_escaped
        logits = np.zeros(len(vocab))
        logits[[vocab.encode(closer)[0] for closer in '"}]']] = 3, 2, 1
        logits[[*vocab.encode(wanted[at:].decode(errors="ignore")), min(vocab.eos_ids)][0]] = 30
        return logits

    return scripted_model(score, vocab, vocab.chat_template, **options)


LEAD_INS = ['{"answer": ', "Answer: ", "The best label for this is ", "The answer is "]


def writing(text, vocab, chat_template=None, **options):
    """Sure of each token of `text`, markers read. It keeps its place by counting, white space aside."""
    opening = vocab.encode("<|im_start|>assistant\n", special=True)

    @cache
    def plan(lead_in):
        tokens = [*vocab.encode(lead_in + text, special=True), min(vocab.eos_ids)]
        return tokens, list(accumulate(len(vocab[token]) for token in tokens)), (lead_in + text).encode()

    def score(ids):
        start = len(ids) - ids[::-1].index(opening[0]) - 1 + len(opening)
        reply = vocab.decode_bytes(ids[start:], special=True)
        lead_in = next((each for each in LEAD_INS if reply.startswith(each.strip().encode())), "")
        tokens, ends, wanted = plan("" if text.startswith(lead_in) and text[:1] == "{" else lead_in)
        at = _place_in(wanted, reply)
        index = min(bisect_right(ends, at), len(tokens) - 1)
        token, rest = tokens[index], vocab[tokens[index]][at - ends[index] :]
        if rest != vocab[token] and token not in vocab.eos_ids:  # Forced text has ended inside it.
            token = vocab.matcher(FREE_TEXT).spell(rest)[0]
        logits = np.zeros(len(vocab), np.float32)
        logits[token] = 30
        return logits

    return scripted_model(score, vocab, chat_template or vocab.chat_template, **options)


def _place_in(wanted, reply):
    at, blanks = 0, b" \t\r\n"
    for byte in reply:
        if byte not in blanks:
            at = len(wanted) - len(wanted[at:].lstrip()) + 1 if at < len(wanted) else at + 1
        elif wanted[at : at + 1] == bytes([byte]):
            at += 1
    return at
