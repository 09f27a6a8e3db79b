import csv
import json
from pathlib import Path

import pytest
from PIL import Image

import tiny_gguf
from bytegate.cli.rows import Reader
from convert_model import cached_vision_model

COLOURS = "--choice", "red", "--choice", "green", "--choice", "blue"
QUESTION = "What colour is the image?"


def paint(name, colour):
    Path(name).parent.mkdir(exist_ok=True)
    Image.new("RGB", (64, 48), colour).save(name)
    return name


@pytest.fixture
def tiny(run, tmp_path):
    """Runs `generate` on a vision model with random weights."""
    model, projector = tiny_gguf.write_vision(tmp_path, "gemma3")
    job = "generate", model, "--n-threads", 1, "--n-ctx", 512, "--regex", "[ab]", "--no-describe"
    return lambda *arguments: run(*job, "--mmproj", projector, *arguments)


def test_a_real_model_reads_a_folder_and_its_results_are_labels(run):
    paint("scans/a.PNG", "red"), paint("scans/b.jpg", "blue")
    model = cached_vision_model()
    job = QUESTION, "--input", "scans", *COLOURS, "--n-threads", 1, "--n-ctx", 1024
    outcome = run(
        "generate", model / "model.gguf", *job, "--mmproj", model / "mmproj.gguf", "--output", "a.csv"
    )
    assert outcome.status == 0, outcome.err
    with open("a.csv", encoding="utf-8-sig") as file:
        assert [(row["id"], row["value"]) for row in csv.DictReader(file)] == [
            ("a.PNG", "red"),
            ("b.jpg", "blue"),
        ]
    paint("scans/b.jpg", "green")
    [report] = run("evaluate", model, "a.csv", *job, "--json").records
    assert [(each["line"], each["expected"], each["found"]) for each in report["mistakes"]] == [
        (3, "blue", "green")
    ]


def test_images_come_in_their_order_before_the_prompt(tiny):
    red, blue = paint("red.png", "red"), paint("blue.png", "blue")

    def record(*images):
        return tiny(
            "Go", "--json", "--logprobs", "--show-prompt", *(f"--image={each}" for each in images)
        ).records[0]

    assert record(red, blue)["prompt_text"].partition("Go")[0].count("[image]") == 2
    assert record(red, blue)["fields"] == record(red, blue)["fields"] != record(blue, red)["fields"]
    status, out, err = tiny("--image", red, "--show-prompt")
    assert (status, len(out), err.count("[image]")) == (0, 2, 1)


def test_a_folder_may_mix_texts_and_images_and_a_broken_one_fails_alone(tiny):
    paint("mix/a.JPEG", "red"), paint("mix/f.webp", "blue")
    Path("mix/b.txt").write_text("Some text\n")
    Path("mix/c.png").write_bytes(Path(paint("whole.png", "red")).read_bytes()[:60])
    Path("mix/d.heic").write_bytes(b"\xff\0")
    Path("mix/e.jpg").symlink_to("absent")
    outcome = tiny("Well?", "--input", "mix", "--show-prompt", "--keep", "prompt")
    first, text, *broken, last = outcome.records
    assert outcome.status == 1 and len(broken) == 3
    assert all(f"mix/{each['id']}" in each["error"] for each in broken)
    assert all("value" in each and "[image]" in each["prompt_text"] for each in (first, last))
    assert "Well?" in last["prompt_text"] and "Some text\n\nWell?" in text["prompt_text"]


@pytest.mark.parametrize("job", [["--input", "scans"], ["--input", "rows.jsonl", "--image", "scans/a.png"]])
def test_resuming_notices_a_changed_image(tiny, job):
    Path("rows.jsonl").write_text('"Go"')
    job = *job, "--output", "out.jsonl", "--resume"
    for colour, status, said in ("red", 0, ""), ("red", 0, "1 result already"), ("blue", 2, "another digest"):
        paint("scans/a.png", colour)
        outcome = tiny(*job)
        assert outcome.status == status and said in outcome.err


def test_the_digest_of_an_image_stays_as_stored_results_have_it():
    Path("scans").mkdir()
    Path("scans/a.png").write_bytes(b"abc")
    assert [row.labels["digest"] for row in Reader(question="Go").rows("scans")] == ["25e42eb23aaf"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["Go", "--image", "absent.png"], "--image absent.png is no file"),
        (["Go", "--image", "person.json"], "(person.json) is no image"),
        (["--input", "scans", "--image", "person.json"], "(person.json) is no image"),
        (["--input", "scans", "--raw"], "--raw"),
        (["--input", "chat.jsonl", "--image", "scans/a.png"], "line 1 is a list of messages"),
        (["scans/a.png"], "--image"),
    ],
)
def test_what_would_fail_every_image_is_said_once(tiny, arguments, said):
    paint("scans/a.png", "red")
    Path("chat.jsonl").write_text(json.dumps([{"role": "user", "content": "Go"}]))
    status, out, err = tiny(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and said in err


def test_a_model_without_a_projector_stores_no_failures(generate):
    paint("scans/a.png", "red")
    status, _, err = generate("--input", "scans", "--output", "out.jsonl")
    assert (status, Path("out.jsonl").read_text()) == (2, "") and "--mmproj" in err


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        ("id,value\nb.png,red", "line 2 names scans/b.png, which is no file"),
        ("id,value\n,red", 'give it an "id"'),
        ("file,value\na.png,red", "there is no column 'id'"),
    ],
)
def test_a_label_must_name_a_file_of_the_folder(run, labels, said):
    paint("scans/a.png", "red")
    Path("a.csv").write_text(labels)
    status, _, err = run("evaluate", "absent.gguf", "a.csv", "--input", "scans", *COLOURS)
    assert status == 2 and said in err
