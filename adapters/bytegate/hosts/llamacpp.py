"""The two hooks for llama.cpp: a logits processor for llama-cpp-python, and a native sampler.

Both are called from C, where an exception is dropped and the token is sampled unmasked. So a failure forces
a stop token, and is raised when the `with` block ends.
"""

import ctypes
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from bytegate.hosts.guide import Guide, Steering, force
from bytegate.hosts.processor import Ids, Processor
from bytegate.matching.masks import Logits
from bytegate.matching.matcher import Matcher
from bytegate.matching.vocabulary import Vocabulary
from bytegate.vocab.table import TokenKind
from bytegate_grammars.errors import GenerationError, UsageError

T = TypeVar("T")
HostProcessor = Callable[[NDArray[np.intc], Logits], Logits]

_LONGEST_PIECE = 32  # The host leaves longer tokens out of its text, silently.
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])  # llama_token_data
_NAME = ctypes.create_string_buffer(b"bytegate")
_long_tokens: WeakKeyDictionary[Vocabulary, NDArray[np.intp]] = WeakKeyDictionary()


class LlamaProcessor(Processor[T]):
    _NEVER_CALLED = (
        "the host never called the processor. Pass it as `logits_processor=processor`, not inside a list "
        "(`logit_bias` drops lists), and read a stream or a generator inside the `with` block."
    )

    def __init__(self, llm: Any, vocab: Vocabulary, constraint: object) -> None:
        super().__init__(vocab, constraint)
        self._llm = llm
        self._refuse_drafts()
        if vocab not in _long_tokens:
            long = [token for token, piece in enumerate(vocab) if len(piece) > _LONGEST_PIECE]
            _long_tokens[vocab] = np.array([i for i in long if vocab.kind(i) == TokenKind.TEXT], np.intp)
        self._long = _long_tokens[vocab]

    def extend(self, others: Iterable[HostProcessor]) -> list[HostProcessor]:
        """A list that runs `others` and then this processor. The host adds its `logit_bias` this way."""
        return [partial(self._step, others=list(others))]

    def _step(self, input_ids: Any, scores: Any, others: Iterable[HostProcessor] = ()) -> Any:
        try:
            self._check_call(input_ids)
            if self._error is None:
                for other in others:
                    scores[:] = other(input_ids, scores)
                self._mask(scores)
                return scores
        except BaseException as error:
            self._error = self._error or error
        if not has_grammar(self._llm):  # llama.cpp aborts the process if we force what its grammar bans.
            force(self._stop, scores)
        if not self._in_block and self._error is not None:
            raise self._error  # No block will raise it, but ctypes prints it.
        return scores

    def _check_call(self, input_ids: Ids) -> None:
        """Catches up with the host, and raises if it has done, or will do, what we cannot follow."""
        if not self._catch_up(input_ids[None]) and has_grammar(self._llm):
            raise UsageError(
                "This call has a second constraint, which may contradict the processor's: "
                "drop `grammar`, `response_format` and a named `tool_choice`."
            )
        self._refuse_drafts()
        if error := self._rows[0].error:
            raise error

    def _parents(self, ids: Ids, seen: list[bytes]) -> list[int] | None:
        """This host may ask twice, but never goes back. Asking again where it had to stop is a new prompt."""
        matcher = self._rows[0].matcher
        return [0] if seen == self._seen and not (matcher.tokens and matcher.must_stop) else None

    def _stopped_after(self, text: str, is_text: bool) -> bool:
        """The host never shows its last token. If we were last asked about `text`, that token was a stop."""
        return text == self._rows[0].matcher.text

    def _mask(self, scores: Logits) -> None:
        self._check_width(len(scores))
        row = self._rows[0]
        scores[self._long] = -np.inf
        try:
            row.steer(scores, scores)
        except GenerationError:
            forced = row.matcher.forced()
            if not (forced and forced[0] in self._long and row.matcher.allows(forced[0])):
                raise
            force(self._shorter(forced[0]), scores)

    def _shorter(self, token: int) -> int:
        """The longest token that the host can print and that `token` starts with."""
        start, allows = self.vocab[token][:_LONGEST_PIECE], self._rows[0].matcher.allows
        fitting = (i for i, piece in enumerate(self.vocab) if start.startswith(piece) and allows(i))
        return max(fitting, key=lambda i: (self.vocab.kind(i) == TokenKind.TEXT, len(self.vocab[i])))

    def _refuse_drafts(self) -> None:
        if self._llm.draft_model is not None:
            raise UsageError(
                "This Llama has a `draft_model`, and the host does not tell a processor which drafted token "
                "it is sampling. Set llm.draft_model = None, or use bytegate.load(llm)."
            )


class LlamaSampler(Guide[T]):
    """Pass it wherever llama.cpp takes a sampler. A chain frees it; otherwise call `llama_sampler_free`."""

    _NEVER_CALLED = "llama.cpp never applied the sampler. Add it to the chain that you sample with."

    def __init__(self, vocab: Vocabulary, constraint: object) -> None:
        super().__init__(vocab, constraint)
        self._all_ids = np.arange(len(vocab), dtype=np.int32)
        self._state = _State(self, self._new_output())
        self._pointer = _new_sampler(self._state)

    @property
    def _as_parameter_(self) -> Any:  # How ctypes takes this object for a pointer.
        if self._state.freed:
            raise UsageError("This sampler was freed, alone or with its chain: make another.")
        return self._pointer

    @property
    def matcher(self) -> Matcher:
        """Where the output stands. Read it, as in `matcher.forced()`; `llama_sampler_accept` moves it."""
        return self._state.output.matcher

    def parse(self) -> T:
        """The value of the accepted tokens. Raises `Truncated` if it is not whole."""
        self.check()
        return self._value(self.matcher, ended=False)

    def _new_output(self) -> Steering:
        return Steering(self._start.fork(), self.constraint)


@dataclass
class _State:
    """One native sampler. Clones share their `owner`, which reports the errors of them all."""

    owner: LlamaSampler[Any]
    output: Steering
    failed: bool = False
    freed: bool = False

    def guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        """No exception can cross C, so it is kept for the owner."""
        try:
            if not self.failed:
                action(*arguments)
        except BaseException as error:
            self.failed = True
            self.owner._error = self.owner._error or error

    def mask(self, candidates: Any) -> None:
        ids, logits, all_ids = candidates["id"], candidates["logit"], self.owner._all_ids
        if np.array_equal(ids, all_ids):
            self.output.steer(logits, logits)
            return
        # An earlier sampler has sorted or dropped candidates.
        if len(ids) and not 0 <= ids.min() <= ids.max() < len(all_ids):
            raise UsageError(
                f"The candidates run from id {ids.min()} to {ids.max()}, but the sampler's vocabulary has "
                f"{len(all_ids):,} tokens: make it from this model's vocabulary."
            )
        row = np.full(len(all_ids), -np.inf, np.float32)
        row[ids] = logits
        self.output.steer(row, row)
        logits[:] = row[ids]


# llama.cpp calls the functions below with a sampler whose `ctx` is a key of this.
_states: dict[int, _State] = {}
_keys = itertools.count(1)


def _new_sampler(state: _State) -> Any:
    key = next(_keys)
    _states[key] = state
    return llama_cpp.llama_sampler_init(ctypes.byref(_INTERFACE), ctypes.c_void_p(key))


def _apply(sampler: Any, pointer: Any) -> None:
    state, array = _states[sampler.contents.ctx], pointer.contents
    state.owner._called = True
    if not array.size:
        return
    records = ctypes.c_char * (array.size * _CANDIDATE.itemsize)
    memory = records.from_address(ctypes.addressof(array.data[0]))
    candidates = np.frombuffer(memory, _CANDIDATE)
    state.guarded(state.mask, candidates)
    array.sorted = False
    if state.failed:  # End the output, even if an earlier sampler has dropped the stop token.
        stop = state.owner._stop
        candidates["logit"] = -np.inf
        candidates[min(stop, array.size - 1)] = (stop, 0, 1)


def _accept(sampler: Any, token: int) -> None:
    state = _states[sampler.contents.ctx]
    state.guarded(state.output.follow, token)


def _reset(sampler: Any) -> None:
    state = _states[sampler.contents.ctx]
    state.output, state.failed = state.owner._new_output(), False


def _clone(sampler: Any) -> int:
    state = _states[sampler.contents.ctx]
    return ctypes.addressof(_new_sampler(_State(state.owner, state.output.fork(), state.failed)).contents)


def _free(sampler: Any) -> None:
    _states.pop(sampler.contents.ctx).freed = True


def _returning_pointer(function: Callable[[Any], int], prototype: Any) -> Any:
    """A ctypes callback can return an address, but no typed pointer."""
    return ctypes.cast(
        ctypes.CFUNCTYPE(ctypes.c_void_p, llama_cpp.llama_sampler_p_ctypes)(function), prototype
    )


_INTERFACE = llama_cpp.llama_sampler_i(
    name=_returning_pointer(lambda _: ctypes.addressof(_NAME), llama_cpp.llama_sampler_i_name),
    accept=llama_cpp.llama_sampler_i_accept(_accept),
    apply=llama_cpp.llama_sampler_i_apply(_apply),
    reset=llama_cpp.llama_sampler_i_reset(_reset),
    clone=_returning_pointer(_clone, llama_cpp.llama_sampler_i_clone),
    free=llama_cpp.llama_sampler_i_free(_free),
)
# A chain may be freed while the interpreter shuts down, and must still find its callbacks.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_INTERFACE))


def seed_of(llm: Any) -> int:
    return int(llm._seed)


def root_of(grammar: Any) -> str:
    return str(grammar._root)


def sampler_of(llm: Any) -> Any:
    """That of the call which is running, or ran last."""
    return llm._sampler


def release_callbacks(sampler: Any) -> None:
    """A `Llama` keeps its last sampler, whose callbacks point back at it and so keep its weights alive."""
    for _, custom in sampler.custom_samplers:
        custom.apply_func = lambda _: None


def has_grammar(llm: Any) -> bool:
    """Whether the running call has a GBNF grammar in its sampler chain."""
    chain = sampler_of(llm) and sampler_of(llm).sampler
    count = llama_cpp.llama_sampler_chain_n(chain) if chain else 0
    samplers = (llama_cpp.llama_sampler_chain_get(chain, index) for index in range(count))
    # The host's own Python sampler has no name, and asking for it would crash.
    return any(
        s.contents.iface.contents.name and llama_cpp.llama_sampler_name(s) == b"grammar" for s in samplers
    )
