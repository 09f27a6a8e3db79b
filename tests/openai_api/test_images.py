"""Images on the wire: in each API's form, only as data, within limits, and holding up no other request."""

import asyncio
import base64
import io
import itertools
import logging
import socket
import threading
from contextlib import ExitStack, closing, contextmanager
from unittest.mock import patch

import numpy as np
import pytest
from llama_cpp import Llama, mtmd_cpp
from llama_cpp.llama_chat_format import MTMDChatHandler
from PIL import Image, ImageDraw, ImageFile, ImageFont
from pydantic import BaseModel

import bytegate
import tiny_gguf
from bytegate.requests.generation import Generation
from bytegate_grammars import limits
from convert_model import cached_vision_model
from wire_support import CHAT, eventually, joined, poster, sent, serving, speaker, status

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")
pytest.importorskip("uvicorn")

QUESTION = "Give the text on this sign."
ENCODING = mtmd_cpp, "mtmd_encode_chunk"
NEW_SEEDS = itertools.count(1000)


class Sign(BaseModel):
    text: str


def encoded(image, form="PNG", **options):
    image.save(buffer := io.BytesIO(), form, **options)
    return base64.b64encode(buffer.getvalue()).decode()


def noise(seed, width=56, height=40):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def data_url(data):
    return f"data:image/png;base64,{data}"


def user(*content):
    return [{"role": "user", "content": list(content)}]


def chat_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def responses_part(url):
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def anthropic_part(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def in_messages(url, data):
    """A request in each form that has an image in a user's message."""
    yield "chat/completions", {"messages": user(chat_part(url))}
    yield "chat/completions", {"messages": user({"type": "image_url", "image_url": url})}
    yield "chat/completions", {"messages": [{"role": "user", "content": "", "images": [data]}]}
    yield "responses", {"input": user(responses_part(url))}
    yield "responses", {"input": [{"role": "user", "content": "", "images": [data]}]}
    yield "messages", {"messages": user(anthropic_part(data))}


def in_results(url, data):
    """The same for a tool's result."""
    ask = {"role": "user", "content": "Look."}
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}
    result = {"role": "tool", "tool_call_id": "a", "content": [chat_part(url)]}
    yield "chat/completions", {"messages": [ask, call, result]}
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a", "output": [responses_part(url)]}
    yield "responses", {"input": [ask, call, result]}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [anthropic_part(data)]}
    yield "messages", {"messages": [ask, call, *user(result)]}


def in_every_form(url, data):
    return [*in_messages(url, data), *in_results(url, data)]


@contextmanager
def clients(model, **options):
    with (
        serving(model, **options) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as openai_client,
        anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0) as anthropic_client,
    ):
        yield openai_client, anthropic_client


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Random weights. An image has a token for every 8 by 8 pixels, up to 64."""
    path, projector = tiny_gguf.write_vision(tmp_path_factory.mktemp("vision"), "qwen2.5vl")
    with bytegate.load(path, mmproj=projector, image_max_tokens=64, n_ctx=4096, n_threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def sign():
    image = Image.new("RGB", (512, 512), "blue")
    ImageDraw.Draw(image).text((256, 256), "GATE 42", "white", ImageFont.load_default(100), anchor="mm")
    return encoded(image)


def test_smolvlm_reads_a_sign_through_both_sdks(sign):
    expected, url, text = (
        Sign(text="GATE 42"),
        data_url(sign),
        {"type": "text", "text": QUESTION},
    )
    request = {"model": "local", "max_tokens": 40}
    with (
        bytegate.load(cached_vision_model(), n_ctx=1024, n_threads=1) as model,
        clients(model) as (client, other),
    ):
        chat = client.chat.completions.parse(
            **request, messages=user(chat_part(url), text), response_format=Sign
        )
        assert chat.choices[0].message.parsed == expected
        asked = user(responses_part(url), text | {"type": "input_text"})
        with client.responses.stream(model="local", input=asked, text_format=Sign) as stream:
            assert stream.get_final_response().output_parsed == expected
        message = other.messages.parse(
            **request, messages=user(anthropic_part(sign), text), output_format=Sign
        )
        assert message.parsed_output == expected
        assert message.usage.cache_read_input_tokens > 64

        [*_, (_, body)] = in_results(url, sign)
        body["messages"][-1]["content"].append({"type": "text", "text": "What is the number on the sign?"})
        assert "42" in other.messages.create(**request, **body).content[0].text


def test_a_llama_with_a_vision_handler_still_sees_its_image(sign):
    folder, messages = (
        cached_vision_model(),
        user(chat_part(data_url(sign)), {"type": "text", "text": QUESTION}),
    )
    handler = MTMDChatHandler(str(folder / "mmproj.gguf"), verbose=False)
    options = {"n_ctx": 512, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    with closing(bytegate.attach(Llama(str(folder / "model.gguf"), chat_handler=handler, **options))) as llm:
        grammar = bytegate.regex(r" ?GATE \d+\.?")
        chunks = llm.create_chat_completion(messages, grammar=grammar, temperature=0, stream=True)
        assert joined(chunks)[0].strip(" .") == "GATE 42"


@pytest.mark.parametrize("forms", [in_messages, in_results])
def test_each_form_gives_the_same_prompt_and_usage_counts_the_image(tiny, forms):
    post, data, prompts = poster(tiny), encoded(noise(1)), []
    for path, body in forms(data_url(data), data):
        reply = post(path, body | {"max_tokens": 1, "explain": True}).json()
        prompts.append(reply.get("choices", [reply])[0]["explanation"]["prompt"])
        read = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
        assert sum(reply["usage"].get(key, 0) for key in read) == len(prompts[-1])
    assert prompts == prompts[:1] * len(prompts)
    assert sum(token < 0 for token in prompts[0]) == 7 * 5
    assert post("messages/count_tokens", body).json() == {"input_tokens": len(prompts[0])}


def test_no_url_and_no_path_is_opened(tiny, tmp_path):
    noise(1).save(file := tmp_path / "private.png")
    with socket.create_server(("127.0.0.1", 0)) as listener, serving(tiny) as url:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for name in (address, str(file), file.as_uri(), f"data:image/png;base64,{file}"):
            parts = [{"type": "image", key: name} for key in ("image", "url", "path")]
            parts += [{"type": "image", "source": {"type": "url", "url": name}}]
            parts += [{"type": "input_image", "file_id": name}]
            requests = [
                *in_every_form(name, name),
                *(("messages", {"messages": user(part)}) for part in parts),
            ]
            requests += [("chat/completions", CHAT | {"examples": [[[chat_part(name)], "a"]]})]
            for path, body in requests:
                assert status(url, body | {"max_tokens": 1}, f"/v1/{path}") == 400, body
            as_text = poster(tiny)("responses", {"input": user(name), "max_tokens": 1, "explain": True})
            assert name in as_text.json()["explanation"]["prompt_text"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):  # A connection would be waiting here.
            listener.accept()


@pytest.mark.parametrize("stream", [False, True])
def test_a_broken_file_or_a_model_without_a_projector_is_a_400(tiny, stream):
    whole = encoded(noise(2))
    for model, data, words in [
        (tiny, whole[:400], "cannot be read"),
        (tiny, base64.b64encode(b"<svg/>").decode(), "is no image"),
        (speaker("ok"), whole, "reads only text"),
    ]:
        for path, body in in_every_form(data_url(data), data):
            reply = poster(model)(path, body | {"stream": stream})
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, next(iter(body)))
            assert words in reply.text


def test_pixels_and_images_are_limited_before_any_is_decoded(tiny, monkeypatch):
    def ask(*images):
        parts = [chat_part(data_url(image)) for image in images]
        return poster(tiny)("chat/completions", {"messages": user(*parts), "max_tokens": 1})

    monkeypatch.setattr(limits, "IMAGE_PIXELS", 56 * 40)
    fitting, large = encoded(noise(3)), encoded(noise(3, height=41))
    many = [encoded(noise(seed, 8, 8)) for seed in range(limits.IMAGES + 1)]
    decoded, load = [], ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: decoded.append(image) or load(image))
    for over, words in (ask(large), "56 by 41 pixels"), (ask(*many), f"at most {limits.IMAGES}"):
        assert over.status_code == 400 and words in over.text
    assert not decoded
    assert (ask(fitting).status_code, ask(*many[1:]).status_code) == (200, 200)
    assert decoded


@contextmanager
def held(owner, step):
    """Calls of that function are noted in `calls`, and wait for `release()` or the end of the block."""
    calls, released, original = [], threading.Event(), getattr(owner, step)

    def slow(*arguments):
        calls.append(step)
        assert released.wait(30)
        return original(*arguments)

    with patch.object(owner, step, slow):
        try:
            yield calls, released.set
        finally:
            released.set()


def about_new_images(count=1):
    parts = [anthropic_part(encoded(noise(next(NEW_SEEDS)))) for _ in range(count)]
    return {"model": "local", "messages": user(*parts), "max_tokens": 1}


@pytest.mark.parametrize("step", [(ImageFile.ImageFile, "load"), ENCODING], ids=["decode", "encode"])
def test_decoding_and_encoding_hold_up_no_other_request(tiny, step):
    known, new = about_new_images(), about_new_images()
    with serving(tiny) as url, ExitStack() as stack:
        assert status(url, known) == 200
        with held(*step) as (calls, _):
            waiting = stack.enter_context(closing(sent(url, new)))
            eventually(lambda: calls)
            assert [status(url, body) for body in (CHAT | {"max_tokens": 2}, known)] == [200, 200]
            assert status(url, None, "/health") == 200
        assert waiting.getresponse().status == 200


def test_a_stream_is_kept_alive_during_encoding_which_ends_when_its_client_leaves(tiny, monkeypatch, caplog):
    monkeypatch.setattr("bytegate.serving.server._KEEP_ALIVE_SECONDS", 0.01)
    caplog.set_level(logging.INFO, "bytegate")
    cancels, cancel = [], Generation.cancel
    monkeypatch.setattr(Generation, "cancel", lambda each: cancel(each) or cancels.append(each))
    with serving(tiny) as url, held(*ENCODING) as (calls, release):
        with closing(sent(url, about_new_images(3) | {"stream": True})) as connection:
            with connection.getresponse() as answer:
                assert b": keep-alive\n" in iter(answer.readline, b"")
            eventually(lambda: calls)
        eventually(lambda: cancels)
        release()
        eventually(lambda: "client_gone" in caplog.text)
        assert len(calls) == 1


def test_the_async_client_encodes_outside_the_event_loop(tiny):
    async def main():
        create = bytegate.async_openai_client(tiny).chat.completions.create
        with held(*ENCODING) as (calls, _):
            task = asyncio.create_task(create(**about_new_images()))
            while not calls:
                await asyncio.sleep(0.01)
            assert (await create(model="local", **CHAT, max_tokens=1)).choices and not task.done()
        assert (await task).choices

    asyncio.run(main())


def test_a_photo_fits_in_a_body_and_a_larger_body_is_told_the_option(tiny):
    photo = encoded(noise(4, 4032, 3024), "JPEG", quality=92)
    request = {"model": "local", "max_tokens": 1, "messages": user(anthropic_part(photo))}
    assert len(photo) > 12_000_000
    with clients(tiny) as (_, client):
        assert client.messages.create(**request).usage.output_tokens <= 1
    with (
        clients(speaker("ok")) as (_, client),
        pytest.raises(anthropic.APIStatusError, match="--max-body-bytes"),
    ):
        client.messages.create(**request)


def test_truncation_and_count_tokens_encode_no_image_that_is_not_read(tiny):
    messages, post = [], poster(tiny)
    for seed in range(limits.IMAGES):
        messages += user(anthropic_part(encoded(noise(seed, height=64))))
        messages.append({"role": "assistant", "content": "Seen."})
    body = {"messages": messages + CHAT["messages"], "max_tokens": 1, "explain": True}
    with held(*ENCODING) as (calls, release):
        release()
        assert "context_length_exceeded" in post("chat/completions", body).text
        assert post("messages/count_tokens", about_new_images()).json()["input_tokens"] > 7 * 5
        assert not calls
        reply = post("chat/completions", body | {"truncation": "auto"}).json()
    assert tiny.n_ctx - 100 < reply["usage"]["prompt_tokens"] < tiny.n_ctx
    assert len(calls) == reply["choices"][0]["explanation"]["prompt_text"].count("[image]") > 0
