"""The server, on loopback."""

import asyncio
import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import ExitStack, closing, contextmanager

import pytest

import bytegate
from bytegate.cli import main
from wire_support import (
    ASK,
    CHAT,
    create,
    endless,
    eventually,
    poster,
    prompt_of,
    sent,
    serving,
    speaker,
    status,
)

pytest.importorskip("uvicorn")
openai = pytest.importorskip("openai")

FOR_EVER = CHAT | {"allow_repeats": True}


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
        assert [status(url, **{"x-api-key": key}) for key in ("secret", "Bearer secret")] == [200, 401]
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


def test_uploads_that_stall_lock_nobody_out():
    with serving(speaker("Yes.")) as url, ExitStack() as stack:
        for _ in range(256):
            stack.enter_context(closing(sent(url, "{", **{"Content-Length": "100"})))
        assert status(url) == 200


@pytest.mark.parametrize("step", ["start", "read"])
def test_slow_work_on_many_requests_holds_up_no_other(step, monkeypatch):
    """Starting a request, and reading its tokens, would each run in a small pool or on the event loop."""
    from bytegate.serving.handler import Handler

    stuck, release = [], threading.Event()
    name = {"start": "add_choice", "read": "run"}[step]
    original = getattr(Handler, name)

    def slow(self, *arguments):
        if self.model_name == "slow":
            stuck.append(self)
            release.wait(30)
        return original(self, *arguments)

    monkeypatch.setattr(Handler, name, slow)
    with serving(speaker("Yes.")) as url, ExitStack() as stack:
        stack.callback(release.set)
        slow_ones = [stack.enter_context(closing(sent(url, CHAT | {"model": "slow"}))) for _ in range(40)]
        eventually(lambda: len(stuck) == 40)
        assert (status(url), status(url, None, "/health")) == (200, 200)
        release.set()
        assert {each.getresponse().status for each in slow_ones} == {200}


def test_many_choices_render_their_prompt_once_and_take_one_turn(monkeypatch):
    from bytegate.chat.template import Template

    model, prompts = endless(lambda ids: time.sleep(0.001)), []
    create(model, max_tokens=1)  # The template is probed on first use.
    original = Template.tokenize
    monkeypatch.setattr(Template, "tokenize", lambda *given: prompts.append(given) or original(*given))
    with (
        serving(model) as url,
        closing(sent(url, FOR_EVER | {"n": 128, "temperature": 1, "max_tokens": 900})),
    ):
        eventually(lambda: len(model.runtime.passes) > 10)
        assert len(prompts) == 1
        assert status(url, CHAT | {"max_tokens": 3}) == 200
        assert len(model.runtime.passes) < 900  # No choice of the first request has ended.


def test_health_fails_once_the_model_cannot_serve():
    model = speaker("Yes.")
    with serving(model) as url:
        assert status(url, None, "/health") == 200
        model.close()
        with closing(sent(url, None, "/health")) as connection:
            answer = connection.getresponse()
            assert answer.status == 503 and b"closed" in answer.read()


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages", "completions"])
def test_a_stream_is_kept_alive_while_the_model_reads(path, monkeypatch):
    monkeypatch.setattr("bytegate.serving.server._KEEP_ALIVE_SECONDS", 0.01)
    release = threading.Event()
    body = {"responses": {"input": "Hi"}, "completions": {"prompt": "Hi"}}.get(path, CHAT)
    model, body = endless(lambda ids: release.wait(30) and None), body | {"stream": True, "max_tokens": 2}
    with serving(model) as url, closing(sent(url, body, f"/v1/{path}")) as connection:
        answer = connection.getresponse()
        assert b": keep-alive\n" in iter(answer.readline, b"")
        release.set()
        assert re.search(rb"length|max_tokens|incomplete", answer.read())


def test_only_the_allowed_origins_may_call_and_read():
    def answer(origin, body=CHAT, **more):
        with closing(sent(url, body, Origin=origin, **more)) as connection:
            response = connection.getresponse()
            return response.status, response.headers["access-control-allow-origin"]

    page, other = "http://localhost:3000", "http://localhost:3001"
    key = {"x-api-key": "secret"}
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    with serving(speaker("Yes."), origins=["http://LocalHost:3000/"], api_key="secret") as url:
        assert answer(page, "", method="OPTIONS", **preflight) == (200, page)
        assert [answer(page, **key), answer(page)] == [(200, page), (401, page)]
        assert answer(other, "", method="OPTIONS", **preflight) == (400, None)
        assert answer(other, **key) == (403, None)
    with serving(speaker("Yes."), origins=["*"]) as url:
        assert answer(other) == (200, "*")
    with serving(speaker("Yes.")) as url:
        assert answer(page, "", method="OPTIONS", **preflight) == (403, None)
    for origins in (page, ["localhost:3000"], [f"{page}/chat"]):
        with pytest.raises(bytegate.UsageError, match="origins"):
            bytegate.asgi_app(speaker(""), origins=origins)


def test_defaults_apply_where_a_request_sets_nothing():
    def ask(messages=ASK, **request):
        model = endless()
        defaults = {"max_tokens": 2, "system": "Be brief.", "presence_penalty": 1}
        with (
            serving(model, defaults=defaults) as url,
            openai.OpenAI(base_url=url, api_key="unused") as client,
        ):
            assert client.completions.create(model="m", prompt="Hi").choices[0].text == "ab"
            model.runtime.passes.clear()
            reply = client.chat.completions.create(model="m", messages=messages, **request)
        return reply.choices[0].message.content, "Be brief." in prompt_of(model)

    assert ask() == ("ab", True)
    assert ask(extra_body={"n_predict": 3}, presence_penalty=0) == ("aaa", True)
    assert ask([{"role": "system", "content": "Be kind."}, *ASK]) == ("ab", False)
    for defaults in ({"temprature": 1}, {"temperature": -1}):
        with pytest.raises(bytegate.UsageError, match="temperature"):
            bytegate.asgi_app(speaker(""), defaults=defaults)


def test_the_example_of_a_new_format_works_on_a_port_and_in_the_process(url, monkeypatch):
    from bytegate.serving import formats, handler

    example = {"Handler": handler.Handler}
    exec(textwrap.dedent(formats.__doc__[formats.__doc__.index("    class ") :]), example)
    monkeypatch.setitem(formats.ENDPOINTS, *example["ENDPOINTS"].popitem())
    with closing(sent(url, {"question": "Is it?"}, "/v1/ask")) as connection:
        assert json.load(connection.getresponse()) == {"answer": "Yes."}
    stream = poster(speaker("Y"))("ask", {"question": "Is it?", "stream": True})
    assert stream.text.startswith('data: {"text": "Y"}\n\n')


def test_each_request_is_one_line_of_the_log_without_its_text_or_key(caplog):
    caplog.set_level(logging.INFO, "bytegate")
    key, private = {"x-api-key": "secret"}, [{"role": "user", "content": "Private"}]
    with serving(speaker("Private"), api_key="secret") as url:
        status(url, {"messages": private}, **key)
        status(url, {"messages": [{"role": "Private"}]}, "/v1/messages?key=secret", **key)
        status(url, {"messages": private, "guided_regex": "Private("}, **key)
        status(url, None, "/%1b[2J%0dGET", Authorization="Bearer secre")
    # Another test's server may still be logging its last request.
    own = [record for record in caplog.records if record.thread == caplog.records[-1].thread]
    lines = [re.sub(r" in [\d.]+ s", "", record.message) for record in own]
    assert lines == [
        "POST /v1/chat/completions 200, 25 tokens read (0 cached), 7 written",
        "POST /v1/messages 400: invalid_value in 'messages'",
        "POST /v1/chat/completions 400: invalid_value in 'guided_regex'",
        "GET /%1B%5B2J%0DGET 401: invalid_api_key",
    ]


def test_connections_of_the_command_send_small_writes_at_once():
    from bytegate.serving.listening import listen

    with (
        listen("127.0.0.1", 0) as door,
        socket.create_connection(door.getsockname()),
        door.accept()[0] as connection,
    ):
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_the_command_refuses_to_listen_without_a_key_or_a_free_port(capsys, monkeypatch):
    monkeypatch.delenv("BYTEGATE_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "model.gguf", "--port", str(taken.getsockname()[1])]) == 2
    assert "Change --host or --port" in capsys.readouterr().err
    monkeypatch.delattr(socket, "create_server")
    assert main(["serve", "model.gguf", "--host", "0.0.0.0"]) == 2
    assert "BYTEGATE_API_KEY" in capsys.readouterr().err


SCRIPTED = f"""import sys, time, bytegate; sys.path.append({os.path.dirname(os.path.dirname(__file__))!r})
from wire_support import endless
bytegate.load = lambda *a, **k: endless(lambda ids: time.sleep(0.02))"""


@contextmanager
def command(model, *options, before=""):
    """The URL and the process of `bytegate serve`. Requests get 2 s to finish in."""
    source = f"import bytegate.cli as c, bytegate.serving.listening as l; l._GRACE_SECONDS = 2; {before}"
    arguments = ["serve", model, "--port", "0", "--n-threads", "1", *options]
    with subprocess.Popen(
        [sys.executable, "-c", f"{source}\nexit(c.main())", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"BYTEGATE_API_KEY": "secret"},
    ) as process:
        try:
            url = process.stdout.readline().split()[-1].removesuffix("/v1")
            assert url.startswith("http://127.0.0.1:")
            yield url, process
        finally:
            process.kill()


def test_sigterm_lets_a_short_request_finish_ends_a_long_one_and_logs_no_prompt():
    body = {"messages": [{"role": "user", "content": "Private"}], "stream": True}
    with command("any", before=SCRIPTED) as (url, process):
        assert status(url, body | {"n": 0}, Authorization="Bearer secret") == 400
        long, short = (
            sent(url, body | {"max_tokens": n}, Authorization="Bearer secret").getresponse()
            for n in (4000, 10)
        )
        process.send_signal(signal.SIGTERM)
        assert short.read().endswith(b"data: [DONE]\n\n")
        assert b"shutting down" in long.read().splitlines()[-2]
        printed = process.communicate(timeout=30)[0]
    assert process.returncode == 0
    assert re.findall(r"POST /v1/chat/completions (\d+)", printed) == ["400", "200", "503"]
    assert "Private" not in printed and "Traceback" not in printed


def test_sigterm_ends_the_process_though_a_thread_never_returns():
    stuck = f"{SCRIPTED}\nbytegate.Model.start = lambda *a, **k: print(flush=True) or time.sleep(999)"
    with (
        command("any", before=stuck) as (url, process),
        closing(sent(url, Authorization="Bearer secret")) as connection,
    ):
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert connection.getresponse().status == 503
        assert process.wait(30) == 1


def test_the_command_takes_a_template_defaults_and_an_origin(gguf_path, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{{ 'assistant: ' * add_generation_prompt }}"
    )
    options = ["--chat-template", template, "--system", "Be brief.", "--max-tokens", "1", "--no-repair"]
    with command(gguf_path, *options, "--allow-origin", "http://localhost:3000") as (url, _):
        headers = {"Authorization": "Bearer secret", "Origin": "http://localhost:3000"}
        with closing(sent(url, CHAT | {"explain": True}, **headers)) as connection:
            reply = json.load(connection.getresponse())
    assert reply["usage"]["completion_tokens"] <= 1
    assert reply["choices"][0]["explanation"]["prompt_text"].startswith("system: Be brief.<|im_end|>user: Is")
