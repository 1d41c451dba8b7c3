"""The approval form and the quote artifact, in Chromium. The runs are in this process, so they pause."""

import json

import pytest
from playwright.sync_api import expect

from evolink_flows import NotApprovedError, bulk_generate
from evolink_flows.storage import open_store
from tests.integration.deployments.harness import (
    SELECTION_PIPELINE,
    Run,
    open_resume_form,
    run_in_thread,
    select_decision,
    submit_form,
)
from tests.support.jobs import IMAGE_UC, make_image_rows, read_results

pytestmark = [pytest.mark.xdist_group("flows"), pytest.mark.usefixtures("server")]


def test_decision_is_visible_for_long_quote_and_must_be_explicit(account, page):
    account.destination += "/long" * 30
    step = SELECTION_PIPELINE["steps"]["clip"]
    steps = SELECTION_PIPELINE["steps"] | {f"clip_with_a_long_name_{index}": step for index in range(8)}
    manifest = account.write_manifest(["a very long prompt " * 20] * 3)
    future = run_in_thread(
        bulk_generate, manifest, pipeline={"steps": steps}, auto_approve_usd=0.01, **account.flow_parameters
    )
    run = Run.find_latest(account)
    run.wait_for_form()
    form = open_resume_form(page, run.url)
    max_cost = form.get_by_role("textbox", name="Max Cost")
    expect(form.get_by_label("Select Decision")).to_be_in_viewport(ratio=0.99)
    expect(max_cost).to_be_in_viewport(ratio=0.5)
    assert "long-input/rows.csv" in form.inner_text()

    # Each attempt opens a new dialog, because Prefect's ignores the click that follows a validation error.
    submit_form(form, "'approve' is a required property")
    form.page.close()
    form = open_resume_form(page, run.url)
    select_decision(form, "Approve")
    form.get_by_role("textbox", name="Max Cost").press_sequentially("0,05")
    submit_form(form, "does not match")
    form.page.close()
    assert run.state["name"] == "Paused"

    form = open_resume_form(page, run.url)
    select_decision(form, "Reject")
    submit_form(form)
    with pytest.raises(NotApprovedError, match="The quote was not approved"):
        future.result()
    assert account.books.paid_calls == 0


def test_pilot_shows_samples_and_is_requoted_after_redo_and_price_rise(account, page, run_cli):
    future = run_in_thread(bulk_generate, make_image_rows(6), pilot=2, **account.flow_parameters)
    run = Run.find_latest(account)
    description = run.wait_for_form()
    assert "Pilot: generate 2 rows for $0.00765" in description
    records = json.loads(run_cli("approvals", "--json")[1])["runs"]
    assert [each["quote"] for each in records if each["id"] == run.id] == [
        "Pilot: generate 2 rows for $0.00765."
    ]
    run.approve()

    description = run.wait_for_form(previous=description)
    assert "Generate 4 rows for $0.0153" in description
    assert "The pilot stored 2 of 2 rows" in description
    assert "quoted at $0.00765 cost $0.00765" in description
    artifact = run.read_artifacts()["evolink-quote"]
    assert "http" not in artifact["data"].replace(account.sandbox.base_url, "")
    page.goto(f"{run.url.partition('/runs/')[0]}/artifacts/artifact/{artifact['id']}")
    samples = page.get_by_role("img", name="sample")
    expect(samples).to_have_count(2, timeout=30_000)
    page.wait_for_function(
        "[...document.querySelectorAll('img[alt=sample]')].every(image => image.naturalWidth > 0)"
    )
    page.close()

    sample_id = next(
        key for key, result in read_results(open_store(account.destination)).items() if result["files"]
    )
    assert run_cli("redo", account.destination, sample_id)[0] == 0
    run.approve()
    description = run.wait_for_form(previous=description)
    assert "Generate 5 rows" in description
    assert "marked for redo" in description

    account.sandbox.faults.price_factor = 2
    run.approve()
    description = run.wait_for_form(previous=description)
    assert "Generate 5 rows for $0.0383" in description
    assert "rose" in description
    assert account.books.paid_calls == 2
    run.approve()
    assert future.result().counts == {"stored": 6}
    assert account.books.spent_uc == (2 + 5 * 2) * IMAGE_UC
