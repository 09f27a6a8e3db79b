"""A template that runs too long is stopped, however it spends its time, and is not tried again."""

import pytest

from bytegate import ChatFormat, UsageError
from bytegate.chat import sandbox
from bytegate_grammars import limits
from support import byte_vocab

LONG = "{% set long = range(99999) | list %}"


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        LONG + "{% for a in long %}{% if -1 in long %}{% endif %}{% endfor %}",
        LONG + "{% for a in long if -1 in long %}{% endfor %}",
        LONG + "{{ long | reject('in', long) | list }}",
    ],
    ids=range(4),
)
def test_one_rendering_runs_out_of_time_and_no_other_begins(source, monkeypatch):
    meters, meter = [], sandbox._Meter
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.05)
    monkeypatch.setattr(sandbox, "_Meter", lambda: meters.append(meter()) or meters[-1])
    with pytest.raises(UsageError, match="runs for more than"):
        ChatFormat(source, byte_vocab()).render("Hi", tools=[{"name": "ping", "parameters": {}}])
    assert len(meters) == 1


def test_lists_that_share_their_parts_are_not_compared_without_end(monkeypatch):
    monkeypatch.setattr(limits, "TEMPLATE_BYTES", 4_000_000)
    doubled = "{% for _ in range(60) %}{% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}{% endfor %}"
    with pytest.raises(UsageError, match="too large"):
        sandbox.compile_template("{% set n = namespace(a=1, b=1) %}" + doubled + "{{ n.a == n.b }}")({})
