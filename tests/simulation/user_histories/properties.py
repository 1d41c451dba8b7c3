"""The properties of a user history. Each takes the model, the step just taken, and the results after it."""

from collections import Counter

from tests.simulation.user_histories.model import get_request, is_clip
from tests.simulation.user_histories.table import MODERATED_MARKER, Request


def assert_only_changes_are_bought(model, step, results):
    """Reordering, renaming, adding a column or signing again buys nothing. A new row or candidate buys only that."""
    _assert_photos_are_needed(model, step)
    run_skus = {row.sku for row in step.run_rows}
    clip_requests = {
        Request(model.get_settings(slot).get_clip_prompt(model.rows[slot.sku][0].subject), None, sha256)
        for slot, result in results.items()
        if slot.step == "photo" and slot.sku in run_skus and model.get_settings(slot).is_pipeline
        if result.line["selected"]
        for sha256 in result.task.sha256s
    }
    clips = Counter(
        get_request(task)
        for task in model.books.tasks
        if task.charged and is_clip(task) and task not in model.redone_tasks
    )
    for request in map(get_request, filter(is_clip, step.new_tasks)):
        assert request in clip_requests, f"{request} is not of a selected photo of the run"
        assert clips[request] == 1, f"{request} was bought again"
    if step.is_finished:
        assert clip_requests <= clips.keys(), "a selected photo has no clip"
        for slot, request in model.get_photo_requests().items():
            is_due = slot.sku in run_skus and MODERATED_MARKER not in request.prompt
            assert not is_due or (slot in results and results[slot].task), f"{slot} was not bought"


def _assert_photos_are_needed(model, step):
    requests, run_skus = model.get_photo_requests(), {row.sku for row in step.run_rows}
    owned = model.list_owned_tasks(requests)
    spare_counts = Counter(map(get_request, model.owners.keys() - owned.values() - model.redone_tasks))
    open_slots = [(slot, requests[slot]) for slot in requests.keys() - owned.keys() if slot.sku in run_skus]
    redo_counts = Counter(request for _, request in model.redo_marks.intersection(open_slots))
    open_counts = Counter(request for _, request in open_slots)
    needed = (open_counts - redo_counts - spare_counts) + redo_counts
    bought = Counter(get_request(task) for task in step.new_tasks if not is_clip(task))
    assert bought <= needed, f"{bought - needed} was bought needlessly"


def assert_nothing_moves(model, step, results):
    """No result, verdict or child moves to another row, and no choice changes unasked."""
    requests = model.get_photo_requests()
    photos = {slot: result for slot, result in results.items() if slot.step == "photo"}
    assert photos.keys() == requests.keys(), f"{photos.keys() ^ requests.keys()} left or stayed unasked"
    for slot, task in model.list_owned_tasks(requests).items():
        assert photos[slot].task is task, f"{slot} lost its result"
    tasks = [result.task for result in results.values() if result.task]
    assert len(tasks) == len(set(tasks)), "two generations share a result"
    for slot, result in results.items():
        if not (task := result.task):
            continue
        assert task not in model.redone_tasks, f"{slot} has a result that was marked for redo"
        assert result.line["verdict"] == model.verdicts.get(task), f"{slot} has another verdict"
        if result.line["status"] != "pending_checks":
            expected = "rejected" if model.is_rejected(task, model.get_settings(slot)) else "stored"
            assert result.line["status"] == expected, f"{slot} is {result.line['status']}"
        if slot.step == "photo":
            assert get_request(task) == requests[slot], f"{slot} has the result of another request"
        else:
            parents = [
                photo.task.sha256s
                for photo_slot, photo in photos.items()
                if photo_slot.sku == slot.sku and photo.line["selected"]
                if model.get_settings(slot).select != "all" or photo_slot == slot._replace(step="photo")
            ]
            assert parents == [task.reference_sha256s], f"{slot} is not made from its row's selected photo"
    for sku, (_, settings) in model.rows.items():
        if settings.select != "all":
            _assert_choice(model, sku, [photo for slot, photo in photos.items() if slot.sku == sku])


def _assert_choice(model, sku, photos):
    settings = model.rows[sku][1]
    usable = [photo.task for photo in photos if photo.task and not model.is_rejected(photo.task, settings)]
    selected = [photo.task for photo in photos if photo.line["selected"]]
    previous, previous_rule = model.choices.get(sku, (None, None))
    can_stay = previous in usable and previous_rule == settings.select
    accepted = [task for task in model.new_acceptances if task in usable]
    if settings.select == "manual":
        expected = [task for task, verdict in model.verdicts.items() if task in usable][-1:]
    elif accepted and not (can_stay and model.verdicts.get(previous) == "accept"):
        expected = accepted[-1:]
    elif can_stay:
        expected = [previous]
    else:
        assert selected in [[], *([task] for task in usable)], f"{sku} has an unusable choice"
        return
    assert selected == expected, f"the choice of {sku} changed unasked, or did not change when asked"


PROPERTIES = (assert_only_changes_are_bought, assert_nothing_moves)
