"""Memory levels off, however many schemas and requests come."""

from support import ROOT, run_python

GROWTH = """
    import resource, sys
    sys.path.append(sys.argv[1])
    import bytegate
    from scripted import random_model

    def megabytes():
        unit = 2**20 if sys.platform == "darwin" else 2**10
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit

    model, count = random_model(0), int(sys.argv[2])
    for n in range(count):
        {work}
        model.runtime.passes.clear()
        if n == count // 3:
            warm = megabytes()
    print(megabytes() - warm)
"""


def growth(work, count):
    return float(run_python(GROWTH.format(work=work), ROOT / "tests", count))


def test_memory_is_flat_over_5000_schemas():
    schema = '{"type": "object", "properties": {f"key{n}": {"const": n}}, "required": [f"key{n}"]}'
    assert growth(f'assert model([0], {schema}) == {{f"key{{n}}": n}}', 5000) < 8


def test_memory_is_flat_over_2000_requests_half_of_them_abandoned():
    work = 's = model.stream(str(n), bytegate.regex("[a-z]{9}")); next(s) if n % 2 else list(s)'
    assert growth(work, 2000) < 2
