"""What shows only in a real process: pipes, signals, terminals and imports."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import run_python

SMALL = "--n-threads", 1, "--n-ctx", 512
YES_OR_NO = "--choice", "yes", "--choice", "no"


def test_help_imports_no_heavy_library():
    printed = run_python("""
        import sys
        from bytegate.cli import main
        assert main([]) == main(["generate", "--help"]) == 0
        print(sorted({"numpy", "llguidance", "llama_cpp", "rich", "jinja2"} & set(sys.modules)))
    """)
    assert "--schema FILE" in printed
    assert printed.endswith("[]")


def test_the_prompt_comes_from_stdin_and_the_output_is_utf8_in_any_locale(spawn, gguf_path):
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = spawn("generate", gguf_path, *SMALL, "--schema", "person.json", env=ascii_only)
    out, err = process.communicate("\ufeffJosé is 45.\r\n".encode(), timeout=60)
    assert (process.returncode, out.decode(), err) == (0, '{"name": "José", "age": 45}\n', b"")


def test_text_streams_and_a_closed_pipe_ends_quietly(spawn, gguf_path):
    process = spawn("generate", gguf_path, *SMALL, "Go", "--regex", "[0-9]{400}")
    assert process.stdout.read(1).isdigit()
    process.stdout.close()
    assert (process.wait(60), process.stderr.read()) == (141, b"")


def test_results_from_a_pipe_come_as_they_are_ready_until_ctrl_c(spawn, gguf_path):
    process = spawn("generate", gguf_path, *SMALL, *YES_OR_NO, "--input", "-", "--parallel", 1)
    for line in (1, 2):
        process.stdin.write(b'"Is water wet?"\n')
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["line"] == line
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    [message] = process.stderr.readlines()
    assert message.startswith(b"Interrupted after")


def test_ctrl_c_is_not_lost_in_llama_cpps_log_while_the_model_loads(gguf_path):
    source = """if True:
        import signal, sys
        from bytegate.cli import main
        from bytegate.vocab import llamacpp as log
        signal.signal(signal.SIGINT, signal.default_int_handler)
        log._hearing = log._Callback(lambda *_: signal.raise_signal(signal.SIGINT))
        sys.exit(main(["generate", sys.argv[1], "Go", "--regex", "a"]))
    """
    done = subprocess.run([sys.executable, "-c", source, gguf_path], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (130, b"", b"")


def test_a_bad_line_in_a_pipe_loses_no_result_before_it(spawn, gguf_path):
    process = spawn("generate", gguf_path, *SMALL, *YES_OR_NO, "--input", "-")
    out, err = process.communicate(b'"a"\n"b"\noops\n"c"\n', timeout=60)
    assert (process.returncode, [json.loads(line)["line"] for line in out.splitlines()]) == (2, [1, 2])
    assert err.startswith(b"bytegate: standard input, line 3, column 1")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_an_error(spawn):
    with open("/dev/full", "wb") as full:
        process = spawn("--version", stdout=full)
    assert (
        process.communicate(timeout=60)[1] == b"bytegate: Cannot write the output: No space left on device.\n"
    )
    assert process.returncode == 2


def test_a_terminal_is_shown_a_models_control_characters(on_terminal, gguf_path):
    pattern = r"\x1b\[2J\x9b\r\u202e"
    status, screen, _ = on_terminal(["stdout"], "generate", gguf_path, *SMALL, "Go", "--regex", pattern)
    assert (status, screen) == (0, rb"\u001b[2J\u009b\u000d\u202e" + b"\r\n")


def test_a_terminal_gets_a_progress_bar_and_stdout_only_results(on_terminal, gguf_path):
    Path("rows.jsonl").write_text('"a"\n\n"b"\n')
    status, screen, out = on_terminal(
        ["stderr"], "generate", gguf_path, *SMALL, *YES_OR_NO, "--input", "rows.jsonl"
    )
    assert (status, [json.loads(line)["line"] for line in out.splitlines()]) == (0, [1, 3])
    assert b"2/2" in screen
    assert b"2 results in" in screen


def test_it_does_not_wait_for_a_prompt_from_a_terminal(on_terminal):
    status, screen, _ = on_terminal(["stdin", "stderr"], "generate", "absent.gguf")
    assert status == 2
    assert b"There is no prompt" in screen


def test_messages_and_reports_escape_what_files_hold(run):
    Path("\x1b[2J.json").write_text(json.dumps({"const": "\x9b"}))
    outcomes = [run("check", "\x1b[2J.json", "--text", '"\x1b]0;x\x07"'), run("check", "\x1b[2J.lark")]
    for _, out, err in outcomes:
        assert r"\u001b[2J" in out + err
        assert (out + err).replace("\n", "").isprintable()


def test_piped_text_is_added_to_the_prompt_and_is_what_quotes_come_from(spawn, gguf_path):
    name = {"type": "string", "format": "quote"}
    Path("name.json").write_text(
        json.dumps({"type": "object", "properties": {"name": name}, "required": ["name"]})
    )
    process = spawn("generate", gguf_path, *SMALL, "Extract the name.", "--schema", "name.json", "--json")
    record = json.loads(process.communicate(b"Her name is Ana.\n", timeout=60)[0])
    assert record["value"]["name"] == "Her name is Ana."[slice(*record["fields"]["/name"]["span"])]
    assert "Ana" in record["value"]["name"]


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("--version >&-", 2, "bytegate: Cannot write the output: Bad file descriptor.\n"),
        ("--help >&-", 2, "bytegate: Cannot write the output: Bad file descriptor.\n"),
        ("generate --help > /dev/full", 2, "bytegate: Cannot write the output: No space left on device.\n"),
        ("check absent 2>&-", 2, ""),
        ("check - <&-", 2, "bytegate: standard input: The grammar cannot be used"),
    ],
)
def test_a_closed_or_full_stream_gives_no_traceback(line, status, said):
    if "full" in line and not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    done = subprocess.run(
        ["sh", "-c", f'"$0" -m bytegate {line}', sys.executable], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (status, "") and done.stderr.startswith(said)
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr
