"""Test that signing a URL again is free, and that any other change of its query needs an approver."""

import pytest

from evolink_flows.core import text
from evolink_flows.ledger import codec
from evolink_flows.orchestration.approval_form import create_approval_form
from evolink_flows.report.quote import render_quote
from tests.simulation.pipelines import build_pipeline, make_products
from tests.simulation.simulation import Simulation
from tests.support.jobs import REJECT

SIGNED_URLS = {
    "supabase": "https://p.supabase.co/storage/v1/object/sign/b/a.png?token=eyJh.eyJ1{0}.c2ln",
    "imagekit": "https://img.example/a.png?tr=w-400&ik-t=179900000{0}&ik-s=abc{0}",
    "imgix": "https://shop.imgix.net/a.png?w=400&expires=179900000{0}&s=" + "a" * 31 + "{0}",
    "cloudinary": "https://res.cloudinary.com/c/a.png?__cld_token__=exp=179900000{0}~acl=%2f*~hmac=ab{0}",
    "firebase": "https://firebasestorage.googleapis.com/v0/b/b/o/a.png?alt=media&token=1c9e-{0}",
    "backblaze": "https://f002.backblazeb2.com/file/b/a.png?Authorization=3_2027_ab{0}_dnld",
    "fastly": "https://cdn.example/a.png?token=179900000{0}_" + "a" * 40,
}


def make_url_rows(urls):
    return [{"model": "qwen-image-3.0", "prompt": "a kite", "image_urls": url} for url in urls]


def test_signing_again_buys_nothing():
    simulation = Simulation()
    for version in 1, 2:
        assert simulation.run(make_url_rows(url.format(version) for url in SIGNED_URLS.values())).ok
    assert len(simulation.books.tasks) == len(SIGNED_URLS)


@pytest.mark.parametrize(
    "url",
    [
        "https://p.supabase.co/storage/v1/render/image/sign/b/a.png?token=eyJh.eyJ1{0}.c2ln",
        "https://p.supabase.co/storage/v1/object/sign/b/a.png?token=eyJh,https://cdn.example/{0}.png",
        "https://img.example/a.png?tr=w-40{0}&ik-s=abc",
        "https://shop.imgix.net/a.png?w=40{0}&s=" + "a" * 32,
        "https://cdn.example/download?s=" + "a" * 31 + "{0}",
        "https://cdn.example/download?token=file-{0}",
        "https://f002.backblazeb2.com/b2api/v3/b2_download_file_by_id?fileId={0}&Authorization=4_a",
    ],
)
def test_parameter_that_may_select_content_is_kept(url):
    assert text.strip_url_signatures(url.format(1)) != text.strip_url_signatures(url.format(2))


def test_new_scheme_keeps_stored_parents_and_children(monkeypatch):
    def run_with_signature(version):
        url = SIGNED_URLS["supabase"].format(version)
        pipeline = build_pipeline(model="qwen-image-3.0", input={"prompt": "{name}", "image_urls": url})
        pipeline["steps"]["clip"]["input"]["image_urls"] = ["{steps.photo.file}", url]
        assert simulation.run(make_products(2), pipeline=pipeline).counts == {"stored": 4}

    simulation = Simulation()
    with monkeypatch.context() as patch:
        patch.setattr(text, "_TOKEN_SCHEMES", ())
        run_with_signature(1)
    del simulation.objects[codec.SNAPSHOT_KEY]
    for version in 2, 1, 3:
        run_with_signature(version)
    assert len(simulation.books.tasks) == 4


def test_new_scheme_keeps_the_result_of_a_fallback(monkeypatch):
    simulation, rows = Simulation(), make_url_rows([SIGNED_URLS["supabase"].format(1)])
    simulation.faults.failing_model, simulation.faults.failing_model_code = rows[0]["model"], "service_error"
    options = {"fallback_models": ["nano-banana-2-lite-beta"]}
    with monkeypatch.context() as patch:
        patch.setattr(text, "_TOKEN_SCHEMES", ())
        assert simulation.run(rows, **options).ok
    task_count = len(simulation.books.tasks)
    del simulation.objects[codec.SNAPSHOT_KEY]
    assert simulation.run([rows[0] | {"meta.batch": 2}], **options).ok
    assert len(simulation.books.tasks) == task_count


@pytest.mark.parametrize("is_moved", [False, True])
def test_other_change_of_a_query_is_named_and_not_approved_automatically(is_moved):
    simulation = Simulation()
    urls = [f"https://cdn.example/{number}.png?w=2&ticket=SECRET1" for number in range(10)]
    simulation.run(make_url_rows(urls))
    urls[0] = urls[0].replace("SECRET1", "SECRET2")
    summary = simulation.run(make_url_rows(urls[::-1] if is_moved else urls), auto_approve=9, decision=REJECT)
    ((plan, reason),) = simulation.observer.approval_requests
    assert (summary.exit_status, len(simulation.books.tasks)) == (3, 10)
    for shown in reason, render_quote(plan).to_markdown(), create_approval_form(plan, "")._description:
        assert "Only the query of a URL has changed in 1 paid result" in shown
        assert "ticket" in shown
        assert "SECRET" not in shown


def test_added_row_with_another_query_is_approved_automatically():
    simulation, urls = Simulation(), [f"https://cdn.example/image?id={number}" for number in range(3)]
    simulation.run(make_url_rows(urls[1:]))
    assert simulation.run(make_url_rows(urls), auto_approve=9, decision=REJECT).ok
