"""Installs the wheel, the sdist and a git URL, each in a clean environment, and uses each of them there.

`make package` runs this. The wheel and the sdist are built from the working tree; git installs HEAD.
The wheel also runs without llama.cpp, and with every dependency at its lowest version.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
import venv
import zipfile
from pathlib import Path

from convert_model import cached_gguf

ROOT = Path(__file__).resolve().parent.parent
SOURCES = [ROOT / "adapters", ROOT / "grammars"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
SCHEMA = {"properties": {"age": {"type": "integer"}}, "required": ["age"], "type": "object"}

JOB = """
import sys
from importlib.util import find_spec
from pydantic import BaseModel
import bytegate, bytegate_grammars

for package in (bytegate, bytegate_grammars):
    assert package.__file__.startswith(sys.prefix), package.__file__
for extra in ("torch", "transformers", "openai", "ray", "mlx"):
    assert find_spec(extra) is None, f"{extra} was installed"
for name in bytegate.__all__:
    getattr(bytegate, name)

class Person(BaseModel):
    name: str
    age: int

with bytegate.load(sys.argv[1], n_threads=1) as model:
    person = model("Ana is 31.", Person)
    assert person == Person(name="Ana", age=31), person
    expression = model("Add 2 and 3.", bytegate.stock("arithmetic"), max_tokens=24, on_limit="close")
    compile(expression.strip(), "the output", "eval")
for name in sys.argv[2:]:
    model.vocab.matcher(bytegate.stock(name))
"""

CORE_JOB = """
import datetime, sys
from importlib.util import find_spec
from bytegate import *

assert find_spec("llama_cpp") is None, "llama-cpp-python was installed"
vocab = Vocabulary.load("openai-community/gpt2")
vocab.save_tiktoken("gpt2.tiktoken")
ranks = Vocabulary.load("gpt2.tiktoken", special_tokens=["<|end|>"], eos="<|end|>")
for table in (vocab, ranks):
    for text, count in (('{"a": "2024-02-29"}', 12), ('{"a": "2023-02-29"}', 9)):
        assert table.matcher(dict[str, datetime.date]).count_allowed([*table.encode(text), 50256]) == count
try:
    load(sys.argv[1])
except UsageError as error:
    print(error)
"""


def run(*command, folder):
    done = subprocess.run(
        [*map(str, command)],
        stdin=subprocess.DEVNULL,
        cwd=folder,
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    require(done.returncode == 0, f"{command[0]} ended in:\n{done.stdout}{done.stderr}")
    return done.stdout


def require(condition, message):
    if not condition:
        raise SystemExit(f"The package check failed: {message}")


def new_environment(folder):
    """The folder of its programs. It has no pip: ours installs into it."""
    venv.create(folder)
    return folder / "bin"


def install(programs, *requirements):
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    run(*pip, "install", "--no-compile", *requirements, folder=programs)


def build(scratch):
    """The wheel and the sdist. `build` makes the wheel out of the sdist, as a release would."""
    programs = new_environment(scratch / "builder")
    install(programs, "build")
    run(programs / "python", "-m", "build", "--outdir", scratch / "dist", ROOT, folder=scratch)
    [wheel], [sdist] = (scratch / "dist").glob("*.whl"), (scratch / "dist").glob("*.tar.gz")
    return wheel, sdist


def check_contents(wheel, sdist):
    wanted = {
        path.relative_to(source).as_posix()
        for source in SOURCES
        for path in source.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
        require(any(name.endswith("/LICENSE") for name in archive.namelist()), "the wheel has no licence")
    require(packed == wanted, f"the wheel lacks {sorted(wanted - packed)} and adds {sorted(packed - wanted)}")
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    known = run("git", "ls-files", "--cached", "--others", "--exclude-standard", folder=ROOT).splitlines()
    stray = packed - {*known, "PKG-INFO"}
    require(not stray, f"the sdist holds files that git ignores: {sorted(stray)[:10]}")


def lowest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [each.partition(",")[0].replace(">=", "==") for each in project["dependencies"]]


def check_install(url, pins, folder, model):
    programs = new_environment(folder / "venv")
    install(programs, f"bytegate @ {url}", *pins)
    printed = run(programs / "python", "-I", "-c", CORE_JOB, model, folder=folder)
    require("[llamacpp] extra" in printed, f"without llama-cpp-python, load said {printed!r}")
    run(programs / "bytegate", "check", "--stock", "csv", "--text", "a,b\n1,2\n", folder=folder)
    install(programs, f"bytegate[llamacpp] @ {url}", *pins)
    stock = [path.stem for path in ROOT.glob("grammars/*/stock/*.lark")]
    run(programs / "python", "-I", "-c", JOB, model, *stock, folder=folder)
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    arguments = "generate", model, "Ana is 31.", "--schema", "schema.json", "--n-threads", 1
    printed = run(programs / "bytegate", *arguments, folder=folder)
    require(json.loads(printed) == {"age": 31}, f"bytegate generate wrote {printed!r}")
    run(programs / "python", "-m", "bytegate", "vocab", model, folder=folder)


def main():
    model = cached_gguf()
    with tempfile.TemporaryDirectory() as scratch:
        wheel, sdist = build(Path(scratch))
        check_contents(wheel, sdist)
        print(f"built: wheel {wheel.stat().st_size // 1000} kB, sdist {sdist.stat().st_size // 1000} kB")
        urls = {"wheel": wheel.as_uri(), "lowest": wheel.as_uri(), "sdist": sdist.as_uri()}
        for name, url in (urls | {"git": f"git+{ROOT.as_uri()}"}).items():
            start = time.perf_counter()
            pins = lowest_versions() if name == "lowest" else []
            check_install(url, pins, Path(scratch, name), model)
            print(f"{name}: installed and ran in {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
