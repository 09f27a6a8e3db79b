"""llama.cpp, by way of llama-cpp-python."""

from bytegate.checks import require_llama_cpp

require_llama_cpp()
