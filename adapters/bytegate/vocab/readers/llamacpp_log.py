"""Keeping llama.cpp's log off the terminal, and its errors for our messages."""

import ctypes
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_ERROR = 4  # ggml_log_level
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)

_lock = threading.Lock()
_listeners: dict[int, list[tuple[bool, list[str]]]] = {}  # The open blocks of each thread.
_usual_callback, _usual_data = ctypes.c_void_p(), ctypes.c_void_p()


def _hear(level: int, text: bytes, _: Any) -> None:
    blocks = _listeners.get(threading.get_ident(), [])
    if level == _ERROR:
        for _, errors in blocks:
            errors.append(text.decode(errors="replace").strip())
    if not blocks and _usual_callback.value:  # Someone else's thread.
        _Callback(_usual_callback.value)(level, text, _usual_data)
    elif blocks and blocks[-1][0]:
        print(text.decode(errors="replace"), end="", file=sys.stderr, flush=True)


_hearing = _Callback(_hear)


@cache
def _native(name: str) -> Any:
    from llama_cpp import llama_cpp

    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)((name, llama_cpp._lib))


@contextmanager
def quiet(verbose: bool = False) -> Iterator[list[str]]:
    """Silences this thread's log, or prints it all if `verbose`. Yields a list that collects its errors."""
    set_log, get_log = _native("llama_log_set"), _native("llama_log_get")
    errors: list[str] = []
    thread = threading.get_ident()
    with _lock:
        if not _listeners:
            get_log(ctypes.byref(_usual_callback), ctypes.byref(_usual_data))
            set_log(_hearing, None)
        _listeners.setdefault(thread, []).append((verbose, errors))
    try:
        with _interrupt_deferred():
            yield errors
    finally:
        with _lock:
            _listeners[thread].pop()
            if not _listeners[thread]:
                del _listeners[thread]
            if not _listeners:
                set_log(_usual_callback, _usual_data)


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Holds Ctrl-C until the block ends: ctypes would swallow it if it were raised in the log's callback."""
    if threading.current_thread() is not threading.main_thread() or not callable(
        usual := signal.getsignal(signal.SIGINT)
    ):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda _, frame: held.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if held:
            usual(signal.SIGINT, held[0])
