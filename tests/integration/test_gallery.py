import csv
import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from evolink_flows.core.errors import InputError, StorageError
from evolink_flows.core.money import Currency
from evolink_flows.core.result import CheckOutcome, EarlierAttempt, Failure, StoredFile
from evolink_flows.manifest.formulas import unescape_formula
from evolink_flows.report.gallery import serve_gallery, write_gallery
from evolink_flows.storage import open_store
from tests.support.browser import page  # noqa: F401
from tests.support.gallery import FakeReviewBackend, get_page_url, make_reference, make_result, store_sample

# ruff: noqa: F811

MARKUP = "</script><!--<script><img src=x onerror=alert(1)> $data &amp;"
FAILED_CHECK = CheckOutcome("blank", "failed", reason="One flat colour")


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path / "spring sale"))


@pytest.fixture
def backend():
    return FakeReviewBackend()


def open_as_file(page, store, results):
    write_gallery(store, results)
    page.goto(get_page_url(store))


def press_keys(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def expect_ids(page, *ids, selector="article"):
    expect(page.locator(selector)).to_have_count(len(ids))
    for index, id in enumerate(ids):
        expect(page.locator(selector).nth(index)).to_have_attribute("data-id", id)


def expect_loaded_images(page, selector, count):
    page.wait_for_function(
        "([selector, count]) => [...document.querySelectorAll(selector)]"
        ".filter((image) => image.naturalWidth).length == count",
        arg=[selector, count],
    )


def download_verdicts(page):
    press_keys(page, "s")
    with page.expect_download() as download:
        page.get_by_role("button", name="Save verdicts.csv").press("Enter")
    press_keys(page, "Escape")
    assert download.value.suggested_filename == "verdicts.csv"
    with download.value.path().open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "attempt_id", "verdict"]
    return rows


def make_pipeline_results(row_ids):
    for row_id in row_ids:
        for candidate in (1, 2, 3):
            fields = {"row_id": row_id, "step": "photo", "candidate": candidate, "select": "manual"}
            yield make_result(f"{row_id}{candidate}", **fields)
        yield make_result(f"{row_id}-clip", "blocked", "wan", row_id=row_id, step="clip")


def test_rows_of_a_partial_run_keep_their_own_select_rule_and_a_held_result_is_reviewable(page, store):
    held = make_result("held", "pending_checks", attempt_id="ef-held", step="photo")
    open_as_file(page, store, [*make_pipeline_results("a"), held])

    expect(page.locator("footer")).to_contain_text("1 row needs a choice")
    expect(page.get_by_label("Status", exact=True)).to_contain_text("waiting for a check · 1")
    expect(page.locator(".badge.pending_checks")).to_have_text("waiting for a check")
    page.get_by_role("button", name="Accept held").press("Enter")
    expect(page.locator(".badge.pending_checks")).to_have_count(0)


def expect_media_to_play(page, store, url):
    images = [
        store_sample(store, "image", "凧 #1?%20+é"),
        store_sample(store, "image", "kite-2", size=200_000),
    ]
    clips = [store_sample(store, "video", "clip"), store_sample(store, "audio", "jingle")]
    write_gallery(store, [make_result("images", files=images), make_result("clips", files=clips)])
    page.goto(url)
    expect_loaded_images(page, "article:first-child img", 2)
    press_keys(page, "ArrowRight Enter")
    page.wait_for_function("() => document.querySelector('#stage video').duration > 3")
    seek = """(video) => new Promise((resolve) => {
        video.pause();
        video.onseeked = () => resolve(video.currentTime);
        video.currentTime = 3;
    })"""
    assert page.locator("#stage video").evaluate(seek) == 3
    press_keys(page, "ArrowDown")
    page.wait_for_function("() => document.querySelector('#stage audio').duration > 3")
    press_keys(page, "Escape")
    expect(page.locator("#media-notice")).to_be_hidden()


def test_media_plays_from_file_served_directory_and_private_bucket(page, store, bucket):
    expect_media_to_play(page, store, get_page_url(store))
    for served_store in (store, open_store(f"{bucket}/spring sale")):
        write_gallery(served_store, [])
        with serve_gallery(served_store, None) as url:
            expect_media_to_play(page, served_store, url)
        assert b"X-Amz" not in served_store.read("index.html")


def test_cards_describe_results_and_keep_text_as_text(page, store):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    missing_file = StoredFile("media/lost.png", 1, "", warning="Its format is not known.")
    results = [
        make_result(MARKUP, "failed", MARKUP, input={"prompt": MARKUP}, error=Failure("moderated", MARKUP)),
        make_result("kept", meta={MARKUP: MARKUP, "sku": 2**63 + 1}, files=[missing_file], warning="1 of 2."),
        make_result("voice", outputs=[{"voice_id": "v-17"}], input={"input": "Hello"}),
        make_result("reserved", "running", task_id="t", spent=13_600),
        make_result("quoted", "pending", estimated=3400),
        make_result("lost", "unknown"),
    ]
    open_as_file(page, store, results)

    cards = page.locator("article")
    expect(cards.first.locator("h3, .prompt, .error, .model")).to_have_text(
        [MARKUP, MARKUP, f"moderated: {MARKUP}", MARKUP]
    )
    expect(cards.nth(1).locator(".facts > *")).to_have_text([MARKUP, MARKUP, "sku", "9223372036854775809"])
    expect(cards.nth(1).locator(".warning")).to_have_text("1 of 2. Its format is not known.")
    expect(cards.nth(1).locator(".previews a")).to_have_text("lost.png")
    expect(page.locator("#media-notice")).to_be_visible()
    expect(cards.nth(2)).to_contain_text("v-17")
    expect(page.locator(".cost")).to_have_text(
        ["not bought", "$0.0100", "$0.0100", "$0.0200 reserved", "$0.00500 estimated", "cost unknown"]
    )
    expect(page.locator(".totals dd")).to_have_text(["6", "6", "$0.0400", "not final for 2 results"])
    press_keys(page, "Enter")
    expect(page.locator("#viewer-title, .full-prompt")).to_have_text([MARKUP, MARKUP])
    assert {urlsplit(url).path.rpartition("/")[2] for url in requested_urls} == {"index.html", "lost.png"}

    credits = {"currency": Currency.CREDITS, "charged": 8, "spent": 8, "provisional": True}
    open_as_file(page, store, [make_result("a", **credits)])
    expect(page.locator(".cost")).to_have_text("8 credits so far")
    open_as_file(page, store, [])
    expect(page.locator("#showing")).to_have_text("No results match.")


def test_sharded_results_are_filtered_searched_and_paged_with_state_in_url(page, store):
    results = [make_result(f"sku-{number}") for number in range(10_000)]
    results[7000] = make_result("clip", model="veo", meta={"campaign": "Café Sale"}, step="clip")
    results[8000] = make_result("refused", "failed", "veo", error=Failure("content_policy", "Not allowed."))
    results[9000] = make_result("flat", "rejected", checks=[FAILED_CHECK], task_id="task-r1x")
    open_as_file(page, store, results)
    expect(page.locator("article")).to_have_count(60)

    page.get_by_role("button", name="Next page").click()
    expect(page.locator("#showing")).to_have_text("61–120 of 10,000 results")
    page.get_by_role("spinbutton").fill("999")
    press_keys(page, "Enter")
    page.reload()
    expect(page.locator("article h3").last).to_have_text("sku-9999")

    for label, option, expected_ids in (
        ("Model", "veo", ["clip", "refused"]),
        ("Status", "failed · 1", ["refused"]),
        ("Step", "clip", ["clip"]),
        ("Check", "Failed blank", ["flat"]),
    ):
        page.get_by_label(label, exact=True).select_option(label=option)
        expect_ids(page, *expected_ids)
        page.get_by_role("button", name="Clear filters").click()
    for query, expected_ids in (
        ("sale CAFE", ["clip"]),
        ("cafe\u0301", ["clip"]),
        ("content_policy", ["refused"]),
        ('"of sku-43"', ["sku-43"]),
        ("r1", []),
        ("task-r1x", ["flat"]),
        ("veo", ["clip", "refused"]),
    ):
        page.get_by_label("Search").fill(query)
        expect_ids(page, *expected_ids)
    page.get_by_label("Kept column").select_option("campaign")
    page.get_by_label("Column value").fill("Café Sale")
    page.reload()
    expect_ids(page, "clip")
    expect(page.get_by_label("Search")).to_have_value("veo")

    store.write("gallery/00001.js", b'receiveGalleryShard("another digest","");')
    page.reload()
    expect(page.locator("#shard-notice")).to_contain_text("a run has replaced it")


def test_file_page_keeps_verdicts_and_saves_them_as_csv(page, store):
    ids = ["plain", "=1+1", "-5", "@a", "'tis", "'=x", 'a,"b"', "two\nlines", "凧", "007", "a;b"]
    results = [make_result("liked"), *map(make_result, ids), make_result("busy", "running")]
    open_as_file(page, store, results)
    press_keys(page, "a u s")
    expect(page.locator(".command")).to_have_text(
        [
            f"evolink-flows review '{store.location}' --file verdicts.csv",
            f"evolink-flows redo '{store.location}' --status rejected",
            f"evolink-flows costs '{store.location}'",
        ]
    )
    expect(page.get_by_role("button", name="Save verdicts.csv")).to_be_disabled()
    page.get_by_role("button", name="Reject all matching").press("Enter")
    page.get_by_label("Accept liked").press("Space")
    page.reload()
    rows = download_verdicts(page)
    assert [id for id, _, _ in rows[:4]] == ["plain", "'=1+1", "'-5", "'@a"]
    assert [(unescape_formula(id), attempt_id, verdict) for id, attempt_id, verdict in rows] == [
        *((id, f"ef-{id}", "reject") for id in ids),
        ("liked", "ef-liked", "accept"),
    ]

    # The ledger now has the verdict on "liked", and "plain" has a new attempt.
    results = [
        make_result("liked", verdict="accept"),
        make_result("plain", attempt_id="new"),
        make_result("007"),
    ]
    open_as_file(page, store, results)
    expect(page.locator("#save-status")).to_have_text("1 verdict in this browser only")
    press_keys(page, "c")
    assert download_verdicts(page) == [["007", "ef-007", "reject"], ["liked", "ef-liked", "clear"]]
    page.get_by_label("Verdict", exact=True).select_option("reject")
    expect_ids(page, "007")


def test_keyboard_choices_are_saved_in_order_and_undone(page, store, backend):
    write_gallery(store, make_pipeline_results("abc"))
    with serve_gallery(store, backend) as url:
        page.goto(url)
        expect(page.locator(".review-progress")).to_have_text("0 of 9 reviewed 3 rows need a choice")
        expect_ids(page, "a1", "a2", "a3", "a-clip", selector=".chain:first-child article")
        press_keys(page, "x a ArrowRight ArrowRight a")
        expect_ids(page, "c1", selector="article.current")
        expect(page.locator(".review-progress")).to_have_text("6 of 9 reviewed 1 row needs a choice")
        expect(page.locator(".chain:has(.undecided:visible) h2")).to_have_text(["c"])

        passed_on = "article:has(.badge.selected)"
        page.get_by_label("Accept a3").click()
        expect_ids(page, "a3", "b3", selector=passed_on)
        page.get_by_label("Accept a2").click()
        expect_ids(page, "a2", "b3", selector=passed_on)
        press_keys(page, "u")
        expect_ids(page, "a3", "b3", selector=passed_on)
        expect(page.locator("#save-status")).to_have_text("Saved")
        assert list(backend.verdicts.items()) == [
            ("ef-a1", "reject"),
            ("ef-b3", "accept"),
            ("ef-a2", "accept"),
            ("ef-a3", "accept"),
        ]
        press_keys(page, "Control+z n")
        expect_ids(page, "c1", selector="article.current")
        expect(page.locator("#save-status")).to_have_text("Saved")
        assert backend.verdicts["ef-a3"] is None

        page.get_by_role("button", name="Show the rows that need a choice").click()
        page.reload()
        expect_ids(page, "c1", "c2", "c3")
        press_keys(page, "?")
        expect(page.get_by_role("dialog")).to_contain_text("Accept, and move on")


def test_save_failures_are_shown_and_other_reviewers_verdicts_appear(page, store, backend):
    write_gallery(store, map(make_result, "abc"))
    alert, accepted = page.get_by_role("alert"), "[data-verdict=accept]"
    with serve_gallery(store, backend) as url:
        page.goto(url)
        backend.error = InputError("That attempt was replaced.")
        press_keys(page, "a")
        expect(alert).to_have_text("The verdict on a was not saved. That attempt was replaced.")
        expect_ids(page, selector=accepted)
        backend.error = StorageError("The bucket is unreachable.")
        press_keys(page, "a")
        expect(alert).to_have_text("Not saved yet, retrying. The bucket is unreachable.")
        expect_ids(page, "b", selector=accepted)
    expect(alert).to_contain_text("The server does not respond")
    assert download_verdicts(page) == [["b", "ef-b", "accept"]]

    backend.error = None
    backend.verdicts["ef-c"] = "accept"
    write_gallery(store, map(make_result, "abcd"))
    with serve_gallery(store, backend, urlsplit(url).port):
        expect(alert).to_be_hidden(timeout=15_000)
        expect_ids(page, "b", "c", selector=accepted)
        assert backend.verdicts == {"ef-b": "accept", "ef-c": "accept"}
        expect(page.locator("#outdated-notice")).to_be_visible()


def test_viewer_shows_references_chain_checks_and_attempts(page, store, backend, tmp_path):
    sources = open_store(str(tmp_path / "sources"))
    reference = make_reference(sources, store_sample(sources, "image", "source"))
    files = {name: store_sample(store, "image", name) for name in ("old", "photo", "edit")}
    attempt = EarlierAttempt("ef-0", "first-model", "rejected", 3400, 0, (files["old"],), (FAILED_CHECK,))
    photo = make_result("photo", row_id="a", step="photo", files=[files["photo"]])
    edit = make_result("edit", row_id="a", step="edit", files=[files["edit"]], parent_ids=["photo"])
    edit.references, edit.earlier_attempts = [reference], [attempt]
    edit.checks = [CheckOutcome("sharpness", "passed", 0.75)]
    write_gallery(store, [photo, edit])
    with serve_gallery(store, backend) as server_url:
        for url in (get_page_url(store), server_url):
            page.goto(f"{url}#open=edit")
            expect(page.locator("figcaption")).to_have_text(["Reference · source.png", "From photo"])
            expect_loaded_images(page, "#viewer-references img, #stage img", 3)
        expect(page.locator(".checks")).to_have_text("sharpness (0.75)")
        expect(page.locator(".attempt")).to_contain_text("first-model · $0.00500blank: One flat colour")
        page.get_by_label("Compare with attempt 1").click()
        expect(page.locator("#viewer-references img")).to_have_attribute("src", "media/old.png")

        image = page.locator("#stage img")
        fitted_box = image.bounding_box()
        press_keys(page, "z")
        zoomed_box = image.bounding_box()
        assert zoomed_box["width"] == pytest.approx(2 * fitted_box["width"])
        page.mouse.move(700, 400)
        page.mouse.down()
        page.mouse.move(750, 400)
        page.mouse.up()
        assert image.bounding_box()["x"] == pytest.approx(zoomed_box["x"] + 50)

        page.get_by_label("Show photo").click()
        press_keys(page, "x")
        expect(page.locator("#viewer-title")).to_have_text("edit")
        press_keys(page, "Escape ArrowLeft Enter")
        expect(page.locator("#viewer-badges")).to_have_text("rejected")
        page.go_back()
        expect(page.locator("#viewer")).to_be_hidden()


def test_comparison_and_model_statistics_follow_verdicts(page, store):
    results = [
        make_result(f"{row_id}-{model}", model=model, row_id=row_id, matrix={"model": model}, spent=cost)
        for row_id in "abc"
        for model, cost in (("cheap", 6800), ("costly", 13_600))
        if (row_id, model) != ("b", "costly")
    ]
    results[0].generation_seconds = 12.5
    open_as_file(page, store, results)
    page.get_by_label("Compare").check()
    expect(page.locator(".comparison thead th")).to_have_text(["cheap", "costly"])
    expect(page.locator(".comparison tbody h2")).to_have_text(["a", "b", "c"])
    expect_ids(page, "a-costly", "c-costly", selector="td:nth-child(3) article")

    page.get_by_label("Models").check()
    cells = page.locator("#statistics tbody tr", has_text="cheap").locator("td")
    expect(cells).to_have_text(["$0.0100", "3", "3", "$0.0300", "0%", "0%", "12.5 s"])
    page.go_back()
    press_keys(page, "x ArrowRight x")
    page.get_by_label("Models").check()
    expect(cells).to_have_text(["$0.0300", "1", "3", "$0.0300", "0%", "66.7%", "12.5 s"])
    expect(page.locator(".bars > *")).to_have_text(["costly", "$0.0200", "cheap", "$0.0300"])


def test_phone_loads_only_thumbnails_and_keeps_review_controls_in_reach(page, store, backend):
    files = [store_sample(store, "image", str(index), size=1_500_000) for index in range(4)]
    write_gallery(store, [make_result(f"sku-{index}", files=[files[index % 4]]) for index in range(40)])
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.set_viewport_size({"width": 360, "height": 700})
    with serve_gallery(store, backend) as url:
        page.goto(url)
        expect_loaded_images(page, "article:nth-child(-n+4) img", 4)
        expect(page.locator("article img").first).to_have_attribute("src", re.compile("^thumbnails/"))
        assert not [url for url in requested_urls if urlsplit(url).path.startswith("/media/")]
        page.locator("article").nth(20).scroll_into_view_if_needed()
        for selector in ("#accept", "#reject", "#undo", "#finish"):
            expect(page.locator(selector)).to_be_in_viewport(ratio=1)
        assert page.evaluate("() => document.documentElement.scrollWidth") == 360
