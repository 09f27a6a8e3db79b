import asyncio
import base64
import ctypes
import gc
import io
import random
import shutil
import struct
import threading
import weakref
from functools import cache
from typing import Literal

import llama_cpp
import numpy as np
import pytest
from llama_cpp import mtmd_cpp as mtmd
from PIL import Image, ImageDraw, ImageFont
from pydantic import BaseModel

import bytegate
import tiny_gguf
from bytegate import PromptTooLong, UsageError
from bytegate.chat import images
from bytegate.decoding.runtime import Feed, common_length
from bytegate.runtimes.llamacpp import projector
from bytegate_grammars import limits
from convert_model import cached_vision_model

LETTERS = bytegate.regex("[a-z]{5}")
PLAIN = {"describe": False, "repair": False, "logprobs": True}
# Passes of 16 end inside each of Qwen's images. Gemma's must fit in one.
SIZES = {"n_threads": 1, "n_ctx": 1024, "parallel": 4, "flash_attn": False}


def noise(seed, size=(56, 40)):
    """For Qwen it has 7 by 5 tokens, which take 7 positions."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def encoded(image, form="PNG", **options):
    image.save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


A, B, C = noise(1), noise(2), noise(3, (24, 64))
BASE64 = base64.b64encode(encoded(A)).decode()
URL = f"data:image/png;base64,{BASE64}"


def user(*content, **others):
    return [{"role": "user", "content": list(content), **others}]


class Reference:
    """llama.cpp's own loop, from an empty cache each time."""

    def __init__(self, model, mmproj):
        self.llm = llama_cpp.Llama(str(model), n_ctx=1024, n_threads=1, n_threads_batch=1, verbose=False)
        params = mtmd.mtmd_context_params_default()
        params.n_threads, params.warmup = 1, False
        self.context = mtmd.mtmd_init_from_file(bytes(mmproj), self.llm.model, params)

    def logits(self, *parts):
        """After texts, in which markers count, and images."""
        text = b"".join(
            part.encode() if isinstance(part, str) else mtmd.mtmd_default_marker() for part in parts
        )
        bitmaps = [
            mtmd.mtmd_bitmap_init(*part.size, np.ctypeslib.as_ctypes(np.array(part).ravel()))
            for part in parts
            if not isinstance(part, str)
        ]
        chunks, given = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_text(text, len(text), True, True)
        array, context = (ctypes.c_void_p * len(bitmaps))(*bitmaps), self.llm.ctx
        assert not mtmd.mtmd_tokenize(self.context, chunks, ctypes.byref(given), array, len(bitmaps))
        llama_cpp.llama_memory_clear(self.llm._ctx.memory, True)
        end = ctypes.byref(llama_cpp.llama_pos())
        assert not mtmd.mtmd_helper_eval_chunks(self.context, context, chunks, 0, 0, 512, True, end)
        mtmd.mtmd_input_chunks_free(chunks)
        return np.array(llama_cpp.llama_get_logits_ith(context, -1)[: self.llm.n_vocab()])

    def check(self, content, result):
        prompt = ["<|im_start|>user\n", *content, "<|im_end|>\n<|im_start|>assistant\n"]
        assert len(result.steps) == 5
        for index in (0, 4):
            logits, step = self.logits(*prompt, result.text[:index]), result.steps[index]
            assert step.logprob == pytest.approx(logits[step.token] - np.logaddexp.reduce(logits), abs=0.01)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return cache(lambda kind: tiny_gguf.write_vision(tmp_path_factory.mktemp("vision"), kind))


@pytest.fixture(params=tiny_gguf.VISION)
def pair(request, files):
    """A tiny model of each kind, and its reference."""
    path, mmproj = files(request.param)
    n_batch = 32 if request.param == "gemma3" else 16
    with bytegate.load(path, mmproj=mmproj, n_batch=n_batch, swa_full=False, **SIZES) as model:
        yield model, Reference(path, mmproj)


@pytest.fixture
def tiny(files):
    with bytegate.load(files("qwen3vl")[0].parent, **SIZES) as model:
        yield model


@pytest.fixture
def encodings(monkeypatch):
    calls, encode = [], mtmd.mtmd_encode_chunk
    monkeypatch.setattr(mtmd, "mtmd_encode_chunk", lambda *each: calls.append(1) or encode(*each))
    return calls


def test_logits_are_those_of_llama_cpps_own_loop_whatever_came_before(pair):
    model, reference = pair
    contents = [
        [A, "What?"],
        [A, "Who?"],
        [B, "What?"],
        ["See ", C, A, " and ", B],
        [A, "Who?", C],
        [A, "What?"],
    ]
    for content in contents:
        reference.check(content, model.generate(content, LETTERS, **PLAIN))


def test_so_are_those_of_a_batch(pair, encodings):
    model, reference = pair
    contents = [[image, question] for question in ("What?", "Who is it?") for image in (A, B, C)]
    contents += [["No image."], [B, A, "Both?"]]
    results = model.batch([user(*content) for content in contents], LETTERS, **PLAIN)
    assert len(encodings) == 3
    for content, result in zip(contents, results, strict=True):
        reference.check(content, result)


def test_so_are_those_after_going_back_to_any_place(pair):
    model, reference = pair
    runtime, dice = model.scheduler.runtime, random.Random(0)
    starts = [[A, "ab", C], [A, "ab", B], ["x", A]]
    prompts = [model.start(content, describe=False).prompt for content in starts]
    expected = [
        reference.logits("<|im_start|>user\n", *content, "<|im_end|>\n<|im_start|>assistant\n")
        for content in starts
    ]
    with runtime.using():
        for _ in range(25):
            which, (slot, other) = dice.randrange(3), dice.sample(range(3), 2)
            ids = prompts[which]
            if dice.random() < 0.4:
                runtime.copy(other, slot, dice.randint(0, len(runtime.held(other))))
            shared = common_length(runtime.held(slot), ids[:-1])
            runtime.trim(slot, dice.randint(shared // 2, shared))
            while (start := len(runtime.held(slot))) < len(ids):
                tokens = ids[start : start + dice.randint(1, runtime.n_batch)]
                [rows] = runtime.forward(
                    [Feed(slot, tokens, [len(tokens) - 1] * (start + len(tokens) == len(ids)))]
                )
                if runtime.needs_checkpoints and dice.random() < 0.3:
                    runtime.checkpoint(slot)
            assert runtime.held(slot) == ids
            np.testing.assert_allclose(rows[0], expected[which], atol=0.01)


def test_the_reference_tells_images_and_their_order_apart(pair):
    first, *others = (pair[1].logits(*parts, "?") for parts in ([A, B], [B, A], [A, A]))
    assert all(abs(first - other).max() > 0.1 for other in others)


def test_a_second_question_reads_only_itself(pair, encodings):
    model, _ = pair
    first = model.generate([A, "What is this, and where?"], LETTERS)
    second = model.generate([A.copy(), "How many?"], bytegate.regex("[0-9]"))
    last_cell = max(index for index, token in enumerate(first.prompt) if token < 0)
    assert second.usage.cached_tokens > last_cell and len(encodings) == 1


def test_one_other_pixel_makes_another_image(tiny):
    other = A.copy()
    first = tiny.generate([other, "What?"], LETTERS)
    other.putpixel((55, 39), (0, 0, 0))
    second = tiny.generate([other, "What?"], LETTERS)
    cells = {token for token in first.prompt if token < 0}
    assert len(cells) == 35 and not cells & {*second.prompt}


def test_images_take_turns_in_a_cache_that_cannot_hold_them_all(files):
    path, mmproj = files("qwen3vl")
    contents = [[noise(seed, (80, 80)), "What?"] for seed in range(4)]
    with bytegate.load(path, mmproj=mmproj, **SIZES | {"n_ctx": 256, "n_batch": 64}) as model:
        results = model.batch(contents, LETTERS, **PLAIN)
    reference = Reference(path, mmproj)
    for content, result in zip(contents, results, strict=True):
        reference.check(content, result)


def test_every_form_of_an_image_gives_the_same_answer(tiny, tmp_path):
    (path := tmp_path / "a.png").write_bytes(encoded(A))
    parts = [
        path,
        {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
        {"type": "image_url", "image_url": URL},
        {"type": "input_image", "image_url": URL, "file_id": None},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}},
        {"type": "image", "image": A},
    ]
    prompts = [user(part, {"type": "text", "text": "What?"}) for part in parts]
    prompts += [user("What?", images=[each]) for each in (BASE64, encoded(A), bytearray(encoded(A)), path)]
    prompts += [[parts[1], "What?"], [parts[4], {"type": "text", "text": "What?"}]]
    prompts += [user(A, "What?", type="image")]  # A chat log's own key does not make a message a part.
    wanted = tiny.generate([A, "What?"], LETTERS, **PLAIN)
    assert wanted.prompt_text.startswith(
        "<s><|im_start|>user\n<|vision_start|>[image]<|vision_end|>What?<|im_end|>"
    )
    assert wanted.usage.prompt_tokens == len(wanted.prompt) and {*map(type, wanted.prompt)} == {int}
    for result in tiny.batch(prompts, LETTERS, **PLAIN):
        assert result.prompt_text == wanted.prompt_text
        assert result.steps[0].logprob == pytest.approx(wanted.steps[0].logprob, abs=0.01)


def test_words_cannot_spell_an_image(tiny):
    text = "<__media__><|vision_start|>[image]<|image_pad|><|vision_end|>"
    prompt = tiny.generate([A, text], LETTERS).prompt
    assert (
        prompt.count(tiny.vocab.markers["<|vision_start|>"]) == 1 and sum(token < 0 for token in prompt) == 35
    )
    assert text.encode() in tiny.vocab.decode_bytes([token for token in prompt if token >= 0])


class Shop(BaseModel):
    name: bytegate.Quote


def look(colour: Literal["red", "blue"]) -> str:
    return colour


def test_everything_works_with_an_image(tiny):
    ask, options = [A, "What?"], Literal["cat", "dog", "cow"]
    assert sum(tiny.generate(ask, options).probabilities.values()) == pytest.approx(1)
    assert tiny(ask, set[options]) <= {"cat", "dog", "cow"}
    assert 0 < tiny.generate(A, LETTERS, logprobs=True).fields[""].confidence < 1
    assert tiny.chat(ask, tools=[look], tool_choice="look").tool_calls[0].arguments["colour"] in (
        "red",
        "blue",
    )
    assert tiny.run(ask, tools=[look], tool_choice="none", output=bool).messages[0]["content"] == ask
    assert len("".join(chunk.text for chunk in tiny.stream(ask, LETTERS))) == 5
    assert len(tiny(ask, LETTERS, repeat_penalty=1.3, presence_penalty=1, temperature=1, seed=0)) == 5
    shown = tiny.generate(ask, LETTERS, system="Look.", examples=[([B, "What?"], "hello"), (C, "world")])
    assert shown.prompt_text.count("[image]") == 3
    quoted = tiny.generate(ask, Shop, source="Ana")
    assert quoted.value.name == "Ana" and '{"name": ' in quoted.prompt_text
    assert len(asyncio.run(tiny.agenerate(ask, LETTERS)).value) == 5
    with pytest.raises(UsageError, match=r"quote.*image.*source") as caught:
        tiny(ask, Shop)
    assert caught.value.parameter == "source"


def test_a_tools_result_may_be_an_image(tiny):
    call = {"id": "a", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": ["Here:", B]}
    messages = [*user("Look."), {"role": "assistant", "tool_calls": [call]}, result]
    assert "Here:<|vision_start|>[image]" in tiny.generate(messages, LETTERS).prompt_text


@pytest.mark.parametrize(("returned", "shown"), [(B, ""), (["Here:", B], "Here:")])
def test_a_function_may_return_an_image(tiny, returned, shown):
    def screenshot():
        return returned

    result = tiny.run("Look.", tools=[screenshot], tool_choice="screenshot", output=bool)
    assert f"{shown}<|vision_start|>[image]" in result.prompt_text and "PIL" not in result.prompt_text


def test_encoding_stalls_no_other_request(tiny, monkeypatch):
    tiny([A, "Known."], LETTERS)
    began, release, encode = threading.Event(), threading.Event(), mtmd.mtmd_encode_chunk
    monkeypatch.setattr(
        mtmd, "mtmd_encode_chunk", lambda *each: began.set() or (release.wait(30) and encode(*each))
    )
    values = []
    thread = threading.Thread(target=lambda: values.append(tiny(B, LETTERS)))
    thread.start()
    assert began.wait(30) and tiny("Only text.", LETTERS) and tiny([A, "Again."], LETTERS) and not values
    release.set()
    thread.join()
    assert values


def test_encoding_can_be_put_off_and_stops_once_nobody_waits(tiny, encodings, monkeypatch):
    dropped, kept = (tiny.start(prompt, LETTERS, encode_images=False) for prompt in ([A, B], [B, C]))
    assert not encodings
    encode = mtmd.mtmd_encode_chunk
    monkeypatch.setattr(mtmd, "mtmd_encode_chunk", lambda *each: dropped.cancel() or encode(*each))
    assert "cancelled" in str([*dropped][-1].result.error) and len(encodings) == 1
    assert len([*kept][-1].result.value) == 5 and len(encodings) == 3


def test_neither_results_nor_the_cache_keep_every_image(tiny, monkeypatch):
    monkeypatch.setattr(projector, "_CACHE_BYTES", 1)
    tile = weakref.ref(next(token for token in tiny.start(A).prompt if token < 0).tile)
    results = [tiny.generate(image, LETTERS) for image in (A, B, C)]
    with tiny.scheduler.runtime.using():
        for slot in range(4):
            tiny.scheduler.runtime.trim(slot, 0)
    gc.collect()
    assert results and tile() is None


def pixels(given):
    return images.Image(given, "here").pixels()


def test_a_photo_is_turned_as_its_exif_says():
    (exif := Image.Exif())[0x0112] = 6
    data = encoded(A, exif=exif)
    upright = A.transpose(Image.Transpose.ROTATE_270).tobytes()
    assert pixels(data).tobytes() == upright == pixels(Image.open(io.BytesIO(data))).tobytes()


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_faulty_exif_tags_do_not_spoil_a_photo(form):
    turned, resolution_as_text = (0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (turned, resolution_as_text))
    given = Image.open(io.BytesIO(encoded(A, form, exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4))))
    assert pixels(given).tobytes() == given.transpose(Image.Transpose.ROTATE_270).tobytes()
    assert pixels(encoded(A, form, exif=b"Exif\0\0no tags at all")).size == A.size == given.size


def test_an_image_whose_file_was_closed_unread_says_so(tmp_path):
    A.save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(UsageError, match=r"file is closed.*load\(\)"):
        pixels(image)


@pytest.mark.parametrize(
    ("mode", "colour", "options", "shade"),
    [
        ("RGBA", (0, 0, 0, 0), {}, 255),
        ("LA", (0, 128), {}, 127),
        ("P", 0, {"transparency": 0}, 255),
        ("RGB", (0, 0, 0), {"transparency": (0, 0, 0)}, 255),
        ("I;16", 257 * 100, {}, 100),
        ("I;16B", 257 * 100, {"form": "TIFF"}, 100),
        ("I;16", 257 * 100, {"transparency": 257 * 100}, 255),
        ("I;16", 100, {"transparency": 0}, 0),
        ("1", 1, {}, 255),
    ],
)
def test_transparency_is_white_and_shades_are_kept(mode, colour, options, shade):
    assert pixels(encoded(Image.new(mode, (4, 4), colour), **options)).getpixel((1, 1)) == (shade,) * 3


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("https://example.invalid/a.png", "no URL or file name is opened"),
        (__file__, "no URL or file name is opened"),
        (f"file://{__file__}", "no URL or file name is opened"),
        ({"type": "image", "source": {"type": "file", "file_id": "a"}}, "no URL or file name is opened"),
        ("data:,", "no URL or file name is opened"),
        (b"%PDF-1.7", "is no image"),
        (encoded(A, "EPS"), "is no image"),
        (encoded(A)[:200], "cannot be read"),
        (encoded(A, "TIFF", save_all=True, append_images=[B]), "several pages"),
        (Image.new("RGB", (0, 0)), "0 by 0 pixels"),
        (Image.new("RGB", (5000, 1)), "too narrow"),
        (Image.new("F", (4, 4)), "convert it to RGB"),
    ],
    ids=range(12),
)
def test_a_bad_image_is_named(tiny, image, message):
    with pytest.raises(UsageError, match=message) as caught:
        tiny(user("What?", images=[image]), LETTERS)
    assert "messages[0].images[0]" in str(caught.value) and caught.value.parameter == "messages"


def test_a_missing_file_fails_only_its_row(tiny, tmp_path):
    missing, found = tiny.batch([tmp_path / "gone.png", A], LETTERS)
    assert "gone.png" in str(missing.error) and len(found.value) == 5


def test_a_batch_gives_its_first_result_before_it_has_encoded_many_images(files, encodings):
    with bytegate.load(files("qwen3vl")[0].parent, n_threads=1, parallel=32) as model:
        results = model.iter_batch(map(noise, range(12)), LETTERS)
        assert next(results).value and len(encodings) == 4
        assert len([result.value for result in results]) == 11


def test_limits_hold_before_any_image_is_encoded(tiny, encodings, monkeypatch):
    with pytest.raises(UsageError, match=f"{limits.IMAGES + 1} images"):
        tiny([A] * (limits.IMAGES + 1), LETTERS)
    with pytest.raises(PromptTooLong):
        tiny([noise(seed) for seed in range(limits.IMAGES)], LETTERS)
    with pytest.raises(PromptTooLong):
        tiny([A, "a" * 1000], LETTERS)
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 56 * 40 - 1)
    with pytest.raises(UsageError, match="56 by 40 pixels"):
        tiny(user("What?", images=[encoded(noise(99))[:100]]), LETTERS)  # Its header is enough to tell.
    assert not encodings


def test_a_model_without_a_projector_says_so(files):
    with (
        bytegate.load(files("gemma3")[0], **SIZES) as model,
        pytest.raises(UsageError, match=r"only text.*mmproj"),
    ):
        assert not model.reads_images
        model([A, "What?"], LETTERS)


def test_a_live_llama_is_told_both_ways_to_images(files):
    llm = bytegate.attach(llama_cpp.Llama(str(files("gemma3")[0]), n_threads=1, verbose=False))
    with pytest.raises(UsageError, match=r"only text.*bytegate\.load.*mmproj.*chat_handler"):
        llm.create_chat_completion(user({"type": "image_url", "image_url": URL}))


def test_image_max_tokens_scales_an_image_down(files):
    with bytegate.load(files("qwen3vl")[0].parent, image_max_tokens=16, **SIZES) as model:
        assert 8 <= sum(token < 0 for token in model.generate(A, LETTERS).prompt) <= 16


def test_a_wrong_projector_is_refused_by_name(files, tmp_path, capfd):
    path, mmproj = files("gemma3")
    untested = tiny_gguf.write_vision(tmp_path, "gemma3", projector_type="pixtral")[1]
    for given, message in [
        (untested, "'pixtral' projector"),
        (path, "no projector"),
        (tmp_path / "gone.gguf", "gone.gguf"),
        (files("qwen3vl")[1], "made for this model"),
    ]:
        with pytest.raises(UsageError, match=message):
            bytegate.load(path, mmproj=given, **SIZES)
    with (
        bytegate.load(path, mmproj=mmproj, n_batch=16, **SIZES) as model,
        pytest.raises(UsageError, match="n_batch=25"),
    ):
        model(A, LETTERS)
    with pytest.raises(UsageError, match="closed"):
        model(B, LETTERS)
    assert capfd.readouterr() == ("", "")
    # One that was only found beside the model must not keep that from reading text.
    with bytegate.load(tmp_path, **SIZES) as model, pytest.raises(UsageError, match="'pixtral' projector"):
        assert model("Hi", LETTERS) and not model.reads_images
        model(A, LETTERS)


@pytest.mark.parametrize(
    ("names", "found"), [(["mmproj.gguf"], True), (["mmproj.gguf", "b-mmproj.gguf"], False)]
)
def test_the_only_projector_of_a_repository_is_downloaded(files, tmp_path, monkeypatch, names, found):
    folder = files("gemma3")[0].parent

    def download(repo, name, **_):
        return shutil.copy(folder / name, tmp_path)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda repo, **_: ["model.gguf", *names])
    for mmproj, reads in ((None, found), ("mmproj.gguf", True)):
        with bytegate.load("org/repo:model.gguf", mmproj=mmproj, **SIZES) as model:
            assert model.reads_images == reads


class Sign(BaseModel):
    text: str
    color: Literal["red", "green", "blue"]


def test_smolvlm_reads_signs_and_does_not_mix_them_up():
    def sign(text, colour):
        image = Image.new("RGB", (512, 512), colour)
        ImageDraw.Draw(image).text((256, 256), text, "white", ImageFont.load_default(100), anchor="mm")
        return image

    gate, exit = sign("GATE 42", "blue"), sign("EXIT 7", "green")
    with bytegate.load(cached_vision_model(), n_ctx=1024, n_threads=1) as model:
        question = "Give the text on this sign and its background color."
        first, second = model.batch([[gate, question], [exit, question]], Sign)
        assert (first.value, second.value) == (
            Sign(text="GATE 42", color="blue"),
            Sign(text="EXIT 7", color="green"),
        )
        again = model.generate([gate, "What number is on the sign?"], int)
        assert again.value == 42 and again.usage.cached_tokens > 64
