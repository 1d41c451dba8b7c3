import pytest

from evolink_flows.core.option import rename_options

FLAGS = {"max_cost": "--max-cost", "yes": "--yes"}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Raise `max_cost`, or `other`.", "Raise --max-cost, or `other`."),
        ("Pass `yes=True` with `max_cost=5`.", "Pass --yes with --max-cost 5."),
        (
            "A row's cost exceeds `max_cost`, the run's limit.",
            "A row's cost exceeds --max-cost, the run's limit.",
        ),
        ("`max_cost` got 'a `yes`'.", "--max-cost got 'a `yes`'."),
        ("""Got "it's `yes`", not `yes`.""", """Got "it's `yes`", not --yes."""),
    ],
)
def test_options_become_flags_except_in_quoted_text(message, expected):
    assert rename_options(message, FLAGS) == expected


def test_flow_parameter_keeps_backticks_and_value():
    assert rename_options("Set `max_cost=5`.", {"max_cost": "max_cost_usd"}) == "Set `max_cost_usd=5`."
