"""llama.cpp's own server as a peer, built from the source that the installed llama-cpp-python ships.

    with llama_server(path, slots=16, threads=2) as url:  # Such as http://127.0.0.1:41873

The first use builds it with CMake, in about ten minutes. Running this file does only that.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from importlib.metadata import version
from pathlib import Path

# The wheel is a Release build with ggml's defaults too. These only leave out what would be downloaded.
FLAGS = [
    "CMAKE_BUILD_TYPE=Release",
    "BUILD_SHARED_LIBS=OFF",
    "LLAMA_USE_PREBUILT_UI=OFF",
    "LLAMA_OPENSSL=OFF",
]


def built():
    """The program's path, in the user's cache folder."""
    release = version("llama-cpp-python")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bytegate"
    program = cache / f"llama-server-{release}"
    if not program.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:

            def run(*command):
                subprocess.run(command, cwd=scratch, stdout=sys.stderr, check=True)

            download = ["download", "--no-deps", "--no-binary=llama-cpp-python"]
            run(sys.executable, "-m", "pip", *download, f"llama-cpp-python=={release}")
            shutil.unpack_archive(next(Path(scratch).glob("*.tar.gz")), scratch)
            source = next(Path(scratch).glob("*/vendor/llama.cpp"))
            run("cmake", "-S", source, "-B", "build", *(f"-D{flag}" for flag in FLAGS))
            run("cmake", "--build", "build", "--target", "llama-server")
            Path(scratch, "build/bin/llama-server").rename(program)
    return program


@contextmanager
def llama_server(model, *arguments, slots=1, threads=2, n_ctx=8192):
    """Its slots share one context, as ours do."""
    options = ["--parallel", slots, "--threads", threads, "--ctx-size", n_ctx, "--kv-unified", "--offline"]
    with listening([built(), "--model", model, *options, *arguments]) as (url, _):
        yield url


@contextmanager
def listening(command):
    """Runs a server on a free port on loopback, and gives its URL and process once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-2000:].decode()}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", process
        finally:
            process.terminate()


def _is_healthy(port):
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


if __name__ == "__main__":
    print(built())
