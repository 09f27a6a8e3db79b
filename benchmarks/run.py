"""Runs the benchmarks named on the command line, or all. Each has a process of its own."""

import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ALL = [
    "whole_requests",
    "passes",
    "speculation",
    "images",
    "steps",
    "loading",
    "overhead",
    "growth",
    "processors",
    "text_constraints",
    "tools",
    "wire",
    "serving",
    "fairness",
]
LIBRARIES = ["llama-cpp-python", "llguidance", "outlines", "xgrammar", "glrmask", "numpy"]

if __name__ == "__main__":
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(", ".join(f"{name} {version(name)}" for name in LIBRARIES), flush=True)
    for name in sys.argv[1:] or ALL:
        subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
