import os
import subprocess
import sys

import pytest

from support import ROOT


def test_every_row_is_extracted_once_on_a_local_ray(gguf_path, tmp_path):
    pytest.importorskip("ray")
    from pyarrow.parquet import read_table

    from ray_extraction import Order

    rows = int(os.environ.get("ROWS", 16))
    settings = {"MODEL": str(gguf_path), "OUT": str(tmp_path / "orders"), "ROWS": str(rows)}
    command = [sys.executable, ROOT / "examples/ray_extraction.py"]
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, timeout=300 + rows
    )
    assert done.returncode == 0, done.stderr[-3000:]
    orders = read_table(tmp_path / "orders").to_pylist()
    assert sorted(order["id"] for order in orders) == list(range(rows))
    assert all(order["error"] is None and Order.model_validate(order) for order in orders)
    right = sum(
        "{customer} ordered {quantity} {product}.".format(**order) == order["text"] for order in orders
    )
    assert right >= 0.75 * rows
