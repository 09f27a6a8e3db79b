"""A constraint as a native llama.cpp sampler, for loops on the low-level API."""

import ctypes
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import llama_cpp
import numpy as np

from bytegate.hosts.guide import Guide, Steering
from bytegate.matching.matcher import Matcher
from bytegate.matching.vocabulary import Vocabulary
from bytegate_grammars.errors import UsageError

T = TypeVar("T")

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_NAME = ctypes.create_string_buffer(b"bytegate")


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
    memory = (ctypes.c_char * (array.size * _CANDIDATE.itemsize)).from_address(
        ctypes.addressof(array.data[0])
    )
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
