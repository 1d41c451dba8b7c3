from evolink_flows.core import plan as plans
from evolink_flows.core.money import Currency
from evolink_flows.core.pipeline import GenerationSpec, PipelineSpec, StepSpec
from evolink_flows.core.price import Price
from evolink_flows.core.quote import QuoteBuilder
from evolink_flows.core.row import Row
from evolink_flows.report.quote import format_headline, render_quote
from evolink_flows.report.quote_json import build_plan_totals, iter_plan_rows

DOLLAR = Price("estimated", 680_000)
TOKENS = Price("token_billed", 680_000, "Billed by tokens.")
PARTIAL = Price("partial", 680_000, "Searches cost more.", uses_search=True)
UNPRICED = Price("needs_input", None, "No rule.")


def make_generation(price=DOLLAR, model="model", id="row", **fields):
    pending = plans.PendingWork(plans.Offer(model, "image", price), **fields)
    return plans.PlannedGeneration(Row(id, model, {"prompt": f"prompt of {id}"}), id, pending=pending)


def make_plan(*generations, currency=Currency.UC, **fields):
    builder = QuoteBuilder()
    for generation in generations:
        builder.add_generation("step", generation.row, generation.pending)
    spec = PipelineSpec({"step": StepSpec("step")}, (GenerationSpec("step"),))
    fields |= {"manifest": "rows.csv", "destination": "out", "provider": "evolink", "vendor": "evolink"}
    fields |= {
        "currency": currency,
        "spec": spec,
        "quote": builder.build_quote(),
        "price_source": "the rules",
    }
    return plans.Plan(id="plan", created_at=0, expires_at=86_400, **fields)


def build_plan_json(*generations, **fields):
    plan, rows = (
        make_plan(*generations, **fields),
        [plans.PlannedRow(each.row.id, [each]) for each in generations],
    )
    return build_plan_totals(plan) | {"rows": list(iter_plan_rows(plan, enumerate(rows)))}


def test_headline_states_price_certainty():
    assert format_headline(make_plan()) == "Nothing to buy."
    assert format_headline(make_plan(make_generation(), make_generation())) == "Generate 2 rows for $2.00."
    assert format_headline(make_plan(make_generation(TOKENS))) == "Generate 1 row for about $1.00."
    assert format_headline(make_plan(make_generation(UNPRICED))) == "Generate 1 row at an unknown price."
    assert format_headline(make_plan(make_generation(), make_generation(PARTIAL))).endswith(
        "$2.00, plus an unknown amount for 1 of them."
    )
    assert (
        format_headline(make_plan(make_generation(Price("estimated", 0, is_user_defined=True))))
        == "Generate 1 row for $0.00."
    )


def test_unknown_price_is_never_zero():
    unpriced = make_plan(make_generation(UNPRICED, "a"), make_generation(PARTIAL, "b"))

    output = render_quote(unpriced).to_markdown()

    assert "$0" not in output
    assert "| ` a ` | 1 | unknown | none |" in output
    assert "| ` b ` | 1 | $1.00 or more | partly known |" in output
    assert all(
        expected in output for expected in ("No rule.", "Searches cost more.", "each search is billed")
    )
    assert [
        row["uc"]
        for row in build_plan_json(make_generation(UNPRICED, "a"), make_generation(PARTIAL, "b"))["rows"]
    ] == [None, 680_000]


def test_quote_states_the_approval_limit():
    assert (
        "An approval allows up to $1.50. A price by tokens"
        in render_quote(make_plan(make_generation(TOKENS))).to_plain_text()
    )
    assert (
        "bought only if you give a limit"
        in render_quote(make_plan(make_generation(UNPRICED))).to_plain_text()
    )
    limited = render_quote(make_plan(make_generation(UNPRICED), max_cost=3_400_000)).to_plain_text()
    assert "up to $5.00. Without a full price: 1 row, bought one at a time" in limited


def test_quote_lists_pending_reasons_and_price_sources():
    rows = (
        make_generation(),
        make_generation(reason="changed", changed_fields=("prompt", "size")),
        make_generation(reason="redo"),
        make_generation(reason="retry"),
    )
    diff = plans.PlanDiff(
        paid_count=49_800, dropped_count=12, identical_count=1, identical_example=("b", "a")
    )

    output = render_quote(
        make_plan(
            *rows, account_limits=plans.AccountLimits(6_800_000, None, -5), diff=diff, expected_seconds=600
        )
    ).to_plain_text()

    for expected in (
        "1 new, 1 changed (prompt, size), 1 redo, 1 to try again, 49,800 already paid for. No longer listed: 12 rows.",
        "bought separately: 1 row, such as b and a.",
        "Account: balance $10.00, left on it today $0.00.",
        "about 10 min",
        "Prices come from the rules. The quote expires at 1970-01-02T00:00:00Z.",
    ):
        assert expected in output


def test_pilot_quote_lists_the_remaining_rows():
    output = render_quote(
        make_plan(make_generation(), after_pilot=plans.RemainingRows(99, 680_000, 3))
    ).to_plain_text()

    assert output.startswith("Pilot: generate 1 row for $1.00.")
    assert "the other 99 rows ($1.00 or more)" in output


def test_brief_quote_is_short_and_sums_to_the_total():
    large = make_plan(*(make_generation(model=f"model-{n % 20}", id=f"r{n}") for n in range(2000)))

    brief = render_quote(large, is_brief=True).to_markdown()

    assert "| others | 1,700 | $1,700.00 |" in brief
    assert (brief.count("| 100 | $100.00 |"), brief.count("Prompt of")) == (3, 1)
    assert render_quote(large).to_markdown().count("| 100 | $100.00 |") == 20


def test_morphic_is_quoted_in_credits_for_every_variation():
    generation = make_generation(Price("estimated", 8, is_user_defined=True), task_indexes=(0, 1, 2))
    own = make_plan(generation, currency=Currency.CREDITS)

    assert "| 1 | 24 credits | your own |" in render_quote(own).to_markdown()
    assert build_plan_json(generation, currency=Currency.CREDITS) == {
        "max_credits": 24,
        "total_credits": 24,
        "rows": [{"id": "row", "price_status": "estimated", "credits": 24, "own_price": True}],
    }
