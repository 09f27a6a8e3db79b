"""The server, on loopback."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.client import HTTPConnection

import pytest

import bytegate
from bytegate.cli import main
from wire_support import ASK, endless, serving, speaker

pytest.importorskip("uvicorn")
openai = pytest.importorskip("openai")

CHAT = {"messages": ASK}
FOR_EVER = CHAT | {"allow_repeats": True}


def sent(url, body=CHAT, path="/v1/chat/completions", **headers):
    connection = HTTPConnection(url.removeprefix("http://"), timeout=30)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def status(*arguments, **headers):
    with closing(sent(*arguments, **headers)) as connection:
        return connection.getresponse().status


def eventually(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def url():
    with serving(speaker("Yes."), hosts=["Box"], max_body_bytes=1000) as url:
        yield url


def test_the_sdk_needs_only_the_url(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        chunks = client.chat.completions.create(model="m", messages=ASK, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Yes."
        assert client.responses.create(model="m", input="Hi").output_text == "Yes."
        assert len(client.models.list().data) == 1
    assert (status(url, None, "/health"), status(url, None, "/"), status(url, "{")) == (200, 404, 400)


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        *(({"Host": host}, 200) for host in ("localhost:1", "LOCALHOST", "[::1]:1", "[::1]", "box:80")),
        *(
            ({"Host": host}, 403)
            for host in ("other.example", "localhost.example", "127.0.0.1.example:1", "")
        ),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        *(
            ({"Host": "localhost:1", "Origin": o}, 403)
            for o in ("http://localhost:2", "https://a.example", "null")
        ),
    ],
)
def test_foreign_hosts_and_origins_are_refused(url, headers, expected):
    assert status(url, **headers) == expected


def test_a_body_is_bounded_whether_or_not_it_states_its_length(url):
    body = json.dumps(CHAT).ljust(1000).encode()
    assert [status(url, each) for each in (body, body + b" ", iter([body, b" "]))] == [200, 413, 413]


def test_a_key_is_needed_for_all_but_the_health_check():
    with serving(speaker("Yes."), api_key="secret") as url:
        keys = ["Bearer secret", "Bearer secre", "Bearer é", "secret", ""]
        assert [status(url, Authorization=key) for key in keys] == [200, 401, 401, 401, 401]
        assert (status(url, None, "/v1/models"), status(url, None, "/health")) == (401, 200)
    with pytest.raises(bytegate.UsageError, match="API key"):
        bytegate.asgi_app(speaker(""), api_key="")


@pytest.mark.parametrize(("key", "expected"), [(None, 403), ("secret", 200)])
def test_beyond_loopback_the_app_serves_only_with_a_key(key, expected):
    """No socket is opened: the scope only says where the request arrived."""
    headers = [(b"host", b"localhost")]
    scope = {
        "type": "http",
        "method": "GET",
        "path": "/health",
        "headers": headers,
        "server": ("192.0.2.1", 80),
    }
    answers = []

    async def send(message):
        answers.append(message)

    asyncio.run(bytegate.asgi_app(speaker(""), api_key=key)(scope, None, send))
    assert answers[0]["status"] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_server_says_429_until_a_client_leaves(stream):
    running = threading.Event()
    model = endless(lambda ids: running.set() or time.sleep(0.01), n_ctx=100_000)
    with serving(model, max_requests=1) as url:
        with closing(sent(url, FOR_EVER | {"stream": stream})):
            assert running.wait(30)
            with closing(sent(url)) as second:
                assert (answer := second.getresponse()).status == 429
                assert answer.headers["retry-after"] == "1"
            assert status(url, None, "/health") == 200
        eventually(lambda: status(url, CHAT | {"max_tokens": 1}) == 200)
        eventually(lambda: running.clear() or not running.wait(0.2))


def test_a_client_that_leaves_in_the_middle_of_its_body_holds_no_place():
    with serving(speaker("Yes."), max_requests=1) as url:
        with closing(sent(url, "{", **{"Content-Length": "100"})):
            eventually(lambda: status(url) == 429)
        eventually(lambda: status(url) == 200)


def test_the_command_refuses_to_listen_without_a_key_or_a_free_port(capsys, monkeypatch):
    monkeypatch.delenv("BYTEGATE_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "model.gguf", "--port", str(taken.getsockname()[1])]) == 2
    assert "Change --host or --port" in capsys.readouterr().err
    monkeypatch.delattr(socket, "create_server")
    assert main(["serve", "model.gguf", "--host", "0.0.0.0"]) == 2
    assert "BYTEGATE_API_KEY" in capsys.readouterr().err


def test_sigterm_lets_a_short_request_finish_ends_a_long_one_and_logs_no_prompt(gguf_path):
    source = (
        "import sys, bytegate.cli as c; sys.modules['bytegate.cli.serve']._GRACE_SECONDS = 2; exit(c.main())"
    )
    command = [sys.executable, "-c", source, "serve", gguf_path, "--port", "0", "--n-threads", "1"]
    environment = os.environ | {"BYTEGATE_API_KEY": "secret"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as process:
        try:
            url = process.stdout.readline().split()[-1].removesuffix("/v1")
            assert url.startswith("http://127.0.0.1:")
            body = {
                "messages": [{"role": "user", "content": "Private"}],
                "stream": True,
                "allow_repeats": True,
            }
            assert status(url, body | {"n": 0}, Authorization="Bearer secret") == 400
            long, short = (
                sent(
                    url, body | {"grammar": f"root ::= [a-z ]{{{n}}}"}, Authorization="Bearer secret"
                ).getresponse()
                for n in (8000, 5)
            )
            process.send_signal(signal.SIGTERM)
            assert short.read().endswith(b"data: [DONE]\n\n")
            assert b"shutting down" in long.read().splitlines()[-2]
            printed = process.communicate(timeout=30)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    assert "Private" not in printed and "Traceback" not in printed
