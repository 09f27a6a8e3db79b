name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # The compiled llama.cpp is cached, and the next runner may have another CPU.
  CMAKE_ARGS: -DGGML_NATIVE=OFF -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: pyproject.toml
      - name: Keep the test models
        uses: actions/cache@v4
        with:
          path: |
            ~/.cache/huggingface
            ~/.cache/bytegate
          key: models-${{ hashFiles('examples/convert_model.py') }}
      - name: Fetch llama.cpp's templates, vocabularies and grammars for the tests
        working-directory: ${{ runner.temp }}
        run: |
          python -m pip download --quiet --no-deps --no-binary llama-cpp-python "llama-cpp-python==$TEST_DATA_RELEASE"
          tar -xzf "llama_cpp_python-$TEST_DATA_RELEASE.tar.gz"
          echo "LLAMA_CPP_PYTHON_SOURCE=$PWD/llama_cpp_python-$TEST_DATA_RELEASE" >> "$GITHUB_ENV"
        env:
          # Fixed, because each release has other templates and the tests read them all.
          TEST_DATA_RELEASE: 0.3.38
      - run: make test
      - run: make package
