"""Every Python block of the manual runs, and so does every example."""

import os
import re
import runpy
import sys

import pytest

from bytegate_grammars import limits
from support import ROOT, run_python

PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]
TESTED_APART = ("convert_model", "image_extraction", "ray_extraction")
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if path.stem not in TESTED_APART]

# Values where the model is sure of them, and else only their form.
PRINTS = {
    "demo": r".*\n\nPerson\(name='Marie Curie', birth_city='\w+', birth_year=1867, \w+='\w+'\)\n\n.*\n",
    "langchain_agent": r".*shipped.*\n",
    "llama_processor": r"Person\(name='Maria', age=31\)\n",
    "llama_sampler": r"Person\(name='Maria', age=31\)\n",
    "long_document": r"0 9 Ana Lopez\n(\d+ \d+ .+\n)+",
    "openai_agents": r".*shipped.*\n",
    "openai_sdk": r"Person\(name='Ana', age=31\)\n.*shipped.*\n",
    "pydantic_ai_agent": r"(Trip\(traveler_name='Ana', city='Lima'\)\n){2}",
    "receipts_to_csv": r"field +right .*\n/shop +100% (?s:.*)\nreceipts.csv has the other 3.\n",
    "train_tokenizer": r'(From .*{"city": "(Lisbon|São Paulo|Kraków|東京)", "raining": (true|false)}\n){2}',
    "transformers_processor": r"Person\(name='Maria', age=31\)\nPerson\(name='Bob', age=45\)\n",
    "unsure_tickets": r"I was charged.* billing .*\n(.* (billing|delivery|password|a person) +\(\d+%\)\n){3}",
}


@pytest.fixture(autouse=True)
def _beside_a_model(gguf_path, tmp_path, monkeypatch):
    import huggingface_hub

    (tmp_path / "model.gguf").symlink_to(gguf_path)
    monkeypatch.chdir(tmp_path)
    download = huggingface_hub.hf_hub_download

    def small_download(repo, file, **options):  # The manual names models that are too big for a test.
        return str(gguf_path) if file.endswith(".gguf") else download(repo, file, **options)

    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *a, **k: small_download(*a, **k) if a else download(**k)
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_python_runs(page, request):
    if page.name in ("agents.md", "README.md"):
        os.unlink("model.gguf")
        os.symlink(request.getfixturevalue("agent_path"), "model.gguf")
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in re.finditer(r"(?ms)^```python\n(.*?)^```", text):
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), namespace)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_prints_what_it_promises(example, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(example)])
    monkeypatch.delitem(os.environ, "MODEL", raising=False)
    runpy.run_path(str(example), run_name="__main__")
    assert re.fullmatch(PRINTS[example.stem], capsys.readouterr().out)


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
        for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose):
            path = page.parent / (target or page.name)
            assert path.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name} links to {target}#{anchor}"


def test_the_table_of_limits_is_true():
    rows = re.findall(r"\| ([\d,.]+) \| `([A-Z_]+)` \|", (ROOT / "docs/limits.md").read_text())
    assert {name: float(value.replace(",", "")) for value, name in rows} == {
        name: value for name, value in vars(limits).items() if name.isupper()
    }


def test_importing_loads_no_runtime_tokenizer_or_validator():
    heavy = "llama_cpp tokenizers tiktoken transformers torch pydantic jsonschema_rs jinja2 openai"
    source = (
        "import sys, bytegate; bytegate.Vocabulary, bytegate.regex; print(sys.modules.keys() & sys.argv[1:])"
    )
    assert run_python(source, *heavy.split()) == "set()"
