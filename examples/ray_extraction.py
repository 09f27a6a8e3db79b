"""Extracts a record from each of many notes on Ray Data, with one model in each worker.

    pip install "ray[data]"
    ROWS=10000 WORKERS=8 OUT=orders python examples/ray_extraction.py

`OUT` keeps the Parquet files, and `MODEL=path.gguf` uses your own model. On a cluster, call `extract`
after your own `ray.init()`, with a path that every node can read or with "org/repo:file.gguf".
"""

import os
import random
import site
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, get_args

import pyarrow as pa
import pyarrow.dataset
from pydantic import BaseModel, Field

import bytegate
from convert_model import cached_gguf

Product = Literal["lamps", "chairs", "kettles", "clocks"]
NAMES = ["Ana", "Bilal", "Chen", "Dara", "Emeka", "Freya"]
# A small model needs a worked example. Every prompt begins with it, so a worker computes it only once.
EXAMPLE = [
    {"role": "user", "content": "Omar ordered 12 chairs."},
    {"role": "assistant", "content": '{"customer": "Omar", "quantity": 12, "product": "chairs"}'},
]


class Order(BaseModel):
    customer: str = Field(max_length=30)
    quantity: int = Field(ge=1, le=99)
    product: Product


# Stated, as a batch in which every row failed, or none did, would not tell a column's type.
COLUMNS = pa.schema(
    {"customer": pa.string(), "quantity": pa.int64(), "product": pa.string(), "error": pa.string()}
)


class Extractor:
    """Ray makes one in each worker. The constraint travels there as a pickle; the model loads there."""

    def __init__(self, source, constraint):
        self.model = bytegate.load(source, n_threads=1, n_ctx=4096)
        self.constraint = constraint

    def __call__(self, notes):
        prompts = [[*EXAMPLE, {"role": "user", "content": text}] for text in notes["text"].to_pylist()]
        results = self.model.batch(prompts, self.constraint, max_tokens=64, describe=False)
        # A row that fails keeps its error, and does not stop the job.
        rows = [{"error": str(result.error)} if result.error else result.value for result in results]
        found = pa.Table.from_pylist(rows, COLUMNS)
        return pa.table([*notes.columns, *found.columns], [*notes.column_names, *found.column_names])


def extract(notes, source, workers):
    """`notes`, a dataset with a column "text", with the order's columns added."""
    import ray

    return notes.map_batches(
        Extractor,
        fn_constructor_args=(source, bytegate.json_schema(Order.model_json_schema())),
        # One block at a time, or the first worker to load its model would queue the others' blocks.
        compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1),
        num_cpus=1,
        batch_size=None,  # The whole block: the model keeps its own slots full.
        batch_format="pyarrow",
    )


def note(number):
    """Sample data, which stands in for `ray.data.read_parquet` or `read_json`."""
    pick = random.Random(number)
    text = f"{pick.choice(NAMES)} ordered {pick.randint(2, 99)} {pick.choice(get_args(Product))}."
    return {"id": number, "text": text}


@contextmanager
def local_ray(cpus):
    """A Ray instance that talks to this machine alone, and a folder that lasts as long as it does."""
    with tempfile.TemporaryDirectory() as home:
        # Even with usage reports off, Ray asks the clouds' metadata services where it runs, unless it
        # finds this file in its home. The last setting keeps it on the loopback address, on Linux too.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ |= {"PYTHONUSERBASE": site.getuserbase(), "HOME": home}
        os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        import ray

        with ray.init("local", num_cpus=cpus, include_dashboard=False, object_store_memory=2**28):
            yield ray, Path(home)


def main():
    rows, workers = int(os.environ.get("ROWS", 16)), int(os.environ.get("WORKERS", 2))
    source = str(Path(os.environ.get("MODEL") or cached_gguf()).expanduser().resolve())
    out = os.environ.get("OUT") and Path(os.environ["OUT"]).expanduser().resolve()
    if out and out.exists():
        raise SystemExit(f"{out} exists already: name a new folder.")
    with local_ray(cpus=workers + 1) as (ray, scratch):  # One more, to read and write.
        out = str(out or scratch / "orders")
        blocks = max(workers, rows // 256)
        notes = ray.data.range(rows, override_num_blocks=blocks).map(lambda row: note(int(row["id"])))
        start = time.perf_counter()
        extract(notes, source, workers).write_parquet(out)
        seconds = time.perf_counter() - start
        orders = pyarrow.dataset.dataset(out)
        for order in orders.head(3).to_pylist():
            print(order)
        failed = orders.count_rows(filter=pyarrow.dataset.field("error").is_valid())
        print(f"{orders.count_rows()} rows, {failed} failed, in {seconds:.1f} s on {workers} workers")


if __name__ == "__main__":
    main()
