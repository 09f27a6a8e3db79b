"""The server's limits, just under and just over."""

import json
import socket
import threading
import time
from contextlib import ExitStack, closing

import pytest

from bytegate_grammars import limits
from wire_support import CHAT, endless, eventually, poster, sent, serving, speaker, status

pytest.importorskip("uvicorn")
pytest.importorskip("openai")


@pytest.mark.parametrize(
    ("path", "limit", "body"),
    [
        ("chat/completions", limits.CHOICES, lambda size: CHAT | {"n": size}),
        ("completions", limits.CHOICES, lambda size: {"prompt": ["a"] * size}),
        ("completions", limits.CHOICES // 2, lambda size: {"prompt": ["a", "b"], "n": size}),
        ("completions", 20, lambda size: {"prompt": "a", "echo": True, "logprobs": size}),
        ("chat/completions", limits.PARAMETERS, lambda size: CHAT | {f"key_{n}": 1 for n in range(size)}),
        ("chat/completions", limits.STOP_STRINGS, lambda size: CHAT | {"stop": ["a"] * size}),
        ("chat/completions", limits.STOP_CHARACTERS, lambda size: CHAT | {"stop": "a" * size}),
        ("tokenize", limits.TOKENIZER_INPUT, lambda size: {"prompt": "a" * size}),
        ("detokenize", limits.TOKENIZER_INPUT, lambda size: {"tokens": [97] * size}),
    ],
)
def test_a_size_at_its_limit_passes_and_one_more_is_refused(path, limit, body):
    post = poster(speaker(""))
    assert post(path, body(limit)).status_code == 200
    over = post(path, body(limit + 1))
    assert over.status_code == 400 and f"{limit:,}" in over.text


def started_upload(url):
    """It has sent all of its body but the last byte."""
    body = json.dumps(CHAT)
    return closing(sent(url, body[:-1], **{"Content-Length": str(len(body))}))


def test_a_body_has_a_time_to_come_in(monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 2)
    with serving(speaker("Yes.")) as url, started_upload(url) as slow, started_upload(url) as stalled:
        time.sleep(0.5)
        slow.send(b"}")
        assert slow.getresponse().status == 200
        answer = stalled.getresponse()
        assert (answer.status, answer.headers["connection"]) == (408, "close")


def test_so_have_the_headers_but_a_reply_may_take_any_time(monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 1)
    release = threading.Event()
    with serving(endless(lambda ids: release.wait(30) and None)) as url, ExitStack() as stack:
        waiting = stack.enter_context(closing(sent(url, CHAT | {"max_tokens": 1})))
        address = "127.0.0.1", waiting.port
        slow, stalled, silent = (stack.enter_context(socket.create_connection(address, 30)) for _ in range(3))
        for each in (slow, stalled):
            each.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n")
        time.sleep(0.3)
        slow.sendall(b"\r\n")
        assert slow.recv(12) == b"HTTP/1.1 200"
        assert (stalled.recv(1), silent.recv(1)) == (b"", b"")
        release.set()
        assert waiting.getresponse().status == 200


@pytest.mark.parametrize(("more", "expected"), [(0, 200), (1, 408)])
def test_past_the_spare_uploads_the_oldest_gives_way(more, expected):
    with serving(speaker("Yes."), max_requests=2) as url, ExitStack() as stack:
        oldest = stack.enter_context(started_upload(url))
        assert status(url, None, "/health") == 200
        for _ in range(1 + limits.SPARE_UPLOADS + more):
            newest = stack.enter_context(started_upload(url))
        assert status(url, None, "/health") == 200  # So all have arrived.
        if not more:
            oldest.send(b"}")
        assert oldest.getresponse().status == expected
        newest.send(b"}")
        assert newest.getresponse().status == 200


def test_a_client_that_stops_reading_loses_its_place(monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 1)
    body = CHAT | {"stream": True, "allow_repeats": True, "model": "m" * 100_000}  # Each chunk repeats it.
    with serving(endless(n_ctx=100_000), max_requests=1) as url, closing(sent(url, body)) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        answer = connection.getresponse()
        assert (answer.status, status(url)) == (200, 429)
        eventually(lambda: status(url, CHAT | {"max_tokens": 1}) == 200)
