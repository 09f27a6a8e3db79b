import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

import bytegate
from bytegate.cli import main

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 0, "maximum": 120}},
    "required": ["name", "age"],
}
WEATHER = {
    "name": "get_weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
COMMAND = [sys.executable, "-m", "bytegate"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test runs in a folder of its own, which holds person.json and tools.json."""
    monkeypatch.chdir(tmp_path)
    Path("person.json").write_text(json.dumps(PERSON, indent=2))
    Path("tools.json").write_text(json.dumps([{"type": "function", "function": WEATHER}]))


@pytest.fixture
def run(capsys):
    """Runs the command in this process."""
    return lambda *arguments: Outcome(main([*map(str, arguments)]), *capsys.readouterr())


@pytest.fixture
def generate(run, gguf_path):
    return lambda *arguments: run("generate", gguf_path, "--n-threads", 1, "--n-ctx", 512, *arguments)


@pytest.fixture
def generate_with(run, monkeypatch):
    """Runs `generate` on a scripted model."""

    def with_model(model, *arguments):
        monkeypatch.setattr(bytegate, "load", lambda *_, **__: model)
        return run("generate", "scripted", *arguments)

    return with_model


@pytest.fixture
def spawn():
    """Starts the command as a process, with pipes unless other streams are given."""
    started = []

    def start(*arguments, **options):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        if "generate" in arguments and "Go" in arguments:  # It would wait for text to add to the prompt.
            streams["stdin"] = subprocess.DEVNULL
        # Tests that run as a background job inherit an ignored Ctrl-C.
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        started.append(subprocess.Popen([*COMMAND, *map(str, arguments)], **streams | options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def on_terminal(spawn):
    """Runs the command with these streams on a terminal. Gives its status, the screen and stdout."""

    def run_there(streams, *arguments):
        screen, device = pty.openpty()
        process = spawn(*arguments, env=os.environ | {"TERM": "xterm"}, **dict.fromkeys(streams, device))
        os.close(device)
        shown = b""
        with open(screen, "rb", buffering=0) as reader, suppress(OSError):  # Linux ends it with an error.
            while data := reader.read(4096):
                shown += data
        out, _ = process.communicate(timeout=60)
        return process.returncode, shown, out

    return run_there
