import statistics

from hypothesis import given, settings
from hypothesis import strategies as st

from evolink_flows.core.money import Currency
from evolink_flows.core.result import EarlierAttempt, Result
from evolink_flows.report.model_statistics import ModelStatisticsAccumulator


def make_result(status="stored", model="a", cost=100, **fields):
    return Result("id", status, model, {}, {}, Currency.UC, **{"charged": cost, "spent": cost} | fields)


def compute_statistics(*results):
    accumulator = ModelStatisticsAccumulator()
    for result in results:
        accumulator.add_result(result)
    return accumulator.build_statistics()


def test_cost_per_kept_result_includes_rejected_and_superseded_attempts():
    earlier = [EarlierAttempt("1", "a", "rejected", 100, 0), EarlierAttempt("2", "a", "stored", 101, 0)]
    (item,) = compute_statistics(
        make_result(earlier_attempts=earlier),
        make_result(),
        make_result("rejected"),
        make_result("failed", cost=0),
        make_result("running"),
        make_result("blocked", cost=0),
    )
    assert (item.attempt_count, item.kept_count, item.cost, item.cost_per_kept_result) == (6, 2, 501, 251)
    assert (item.failure_rate, item.rejection_rate) == (1 / 6, 2 / 5)


def test_attempt_before_fallback_counts_against_its_own_model():
    earlier = [EarlierAttempt("1", "primary", "failed", 30, 0, generation_seconds=1)]
    fallback, primary = compute_statistics(make_result(model="fallback", earlier_attempts=earlier))
    assert (fallback.model, fallback.cost_per_kept_result, fallback.failure_rate) == ("fallback", 100, 0)
    assert (primary.cost, primary.cost_per_kept_result, primary.failure_rate) == (30, None, 1)
    assert (primary.rejection_rate, primary.median_generation_seconds) == (None, None)


def test_manual_selection_keeps_only_accepted_results():
    (item,) = compute_statistics(make_result(select="manual", verdict="accept"), make_result(select="manual"))
    assert (item.kept_count, item.cost_per_kept_result, item.rejection_rate) == (1, 200, 0)


def test_unknown_cost_is_not_reported_as_zero():
    (item,) = compute_statistics(make_result(cost=0, charged=None))
    assert (item.unknown_cost_count, item.cost_per_kept_result) == (1, None)
    (item,) = compute_statistics(make_result(cost=0), make_result("failed", cost=0, charged=None))
    assert (item.unknown_cost_count, item.cost_per_kept_result) == (0, 0)


def test_steps_keep_their_order_and_models_are_sorted_by_cost():
    items = compute_statistics(
        make_result(step="photo", cost=300),
        make_result(step="clip", cost=1),
        make_result(step="photo", model="b"),
    )
    assert [(item.step, item.model) for item in items] == [("photo", "b"), ("photo", "a"), ("clip", "a")]


@settings(derandomize=True, database=None, max_examples=30)
@given(st.lists(st.integers(0, 999), min_size=1))
def test_median_generation_time_equals_exact_median(durations):
    (item,) = compute_statistics(*(make_result(generation_seconds=seconds) for seconds in durations))
    assert item.median_generation_seconds == statistics.median(durations)
