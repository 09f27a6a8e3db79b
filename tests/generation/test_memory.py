"""Memory levels off, however many schemas and requests come."""

import pytest

from support import ROOT, run_python

# It reads the memory in use. The peak would not do: a child starts with its parent's.
GROWTH = """
    import sys
    sys.path.append(sys.argv[1])
    import psutil, bytegate
    from scripted import random_model

    model, count, kept = random_model(0), int(sys.argv[2]), []
    for n in range(count):
        {work}
        model.runtime.passes.clear()
        if n == count // 3:
            warm = psutil.Process().memory_info().rss
    print((psutil.Process().memory_info().rss - warm) / 2**20)
"""
NINE_LETTERS = 'bytegate.regex("[a-z]{9}")'


def growth(work, count):
    """Megabytes, over the last two thirds of `count` runs of `work`."""
    return float(run_python(GROWTH.format(work=work), ROOT / "tests", count))


def test_a_leak_shows():
    assert growth(f"kept.append(model.start(str(n), {NINE_LETTERS}))", 2000) > 4


def test_memory_is_flat_over_5000_schemas():
    schema = '{"type": "object", "properties": {f"key{n}": {"const": n}}, "required": [f"key{n}"]}'
    assert growth(f'assert model([0], {schema}) == {{f"key{{n}}": n}}', 5000) < 8


def test_memory_is_flat_over_2000_requests_half_of_them_abandoned():
    assert growth(f"s = model.stream(str(n), {NINE_LETTERS}); next(s) if n % 2 else list(s)", 2000) < 2


@pytest.mark.parametrize(
    "work",
    [
        'model([1] * 500, {"const": "all forced"})',
        'next(model.start([1] * 500, bytegate.regex("forced, and then [a-z]+")).polls())',
    ],
    ids=["all forced", "dropped at once"],
)
def test_memory_is_flat_over_2000_requests_that_need_no_pass(work):
    assert growth(f"{work}; assert not model.runtime.passes", 2000) < 2
