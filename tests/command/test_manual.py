import os
import re
import subprocess
import sys
from pathlib import Path

import typer

from bytegate.cli import app
from support import ROOT

MANUAL = (ROOT / "docs/command.md").read_text(encoding="utf-8")


def test_the_manual_names_every_option_and_no_other():
    commands = typer.main.get_command(app).commands.values()
    options = {
        name
        for command in commands
        for option in command.params
        for name in option.opts + option.secondary_opts
    }
    assert set(re.findall(r"(?<!-)--[a-z][a-z-]+", MANUAL)) - {"--help"} == {
        o for o in options if o[0] == "-"
    }


def test_the_manuals_commands_print_what_it_shows(gguf_path):
    Path("model.gguf").symlink_to(gguf_path)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    sessions = "".join(re.findall(r"(?s)```console\n(.*?)```", MANUAL))
    examples = re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", sessions)
    assert len(examples) > 5
    for command, shown in examples:
        command += " --n-threads 1" * ("model.gguf" in command)
        printed = subprocess.run(
            f"exec 2>&1; {command}", shell=True, env=environment, stdout=subprocess.PIPE, encoding="utf-8"
        ).stdout
        assert re.fullmatch(".*".join(map(re.escape, shown.split("..."))), printed, re.DOTALL), printed
