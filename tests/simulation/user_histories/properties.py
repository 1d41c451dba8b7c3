"""The properties of a user history. Each takes the model, the step just taken, and the results after it."""

from collections import Counter

from evolink_flows import api
from tests.simulation.user_histories.commands import DESTINATION, parse_command
from tests.simulation.user_histories.model import get_request, hash_objects, is_clip, list_selected_tasks
from tests.simulation.user_histories.table import MODERATED_MARKER, PRIVATE_PREFIX, Request


def assert_only_changes_are_bought(model, step, results):
    """Reordering, renaming, adding a column or signing again buys nothing. A new row or candidate buys only that."""
    _assert_photos_are_needed(model, step)
    run_skus = {row.sku for row in step.run_rows}
    clip_requests = {
        _get_clip_request(model, sku, task)
        for sku in run_skus
        if model.rows[sku][1].is_pipeline
        for task in model.list_expected_choices(sku, results)
    }
    clips = Counter(
        get_request(task)
        for task in model.books.tasks
        if task.charged and is_clip(task) and task not in model.redone_tasks
    )
    for request in map(get_request, filter(is_clip, step.new_tasks)):
        assert request in clip_requests, f"{request} is not of a photo that the user expects to be selected"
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
    for sku in model.rows:
        selected = list_selected_tasks(sku, results)
        assert selected == model.list_expected_choices(sku, results), (
            f"{sku} has a choice that was not asked for"
        )


def assert_amounts_match_books(model, step, results):
    """Every reported amount equals the sandbox's books for its scope."""
    for slot, result in results.items():
        assert (result.line["charged_uc"] or 0) == _sum_charges([result.task] * bool(result.task)), slot
    if step.summary and step.is_settled:
        _assert_spend(model, step.summary, {row.sku for row in step.run_rows}, results)
        assert step.summary.run_cost == _sum_charges(step.new_tasks), "the run's cost differs from the books"
    if step.quote:
        assert _sum_charges(step.new_tasks) <= step.quote.limit, "the run cost more than its quote"
    if not step.is_audited:
        return
    _assert_spend(model, api.status(DESTINATION), model.rows.keys(), results)
    expected = Counter()
    for task in model.books.tasks:
        expected[task.model] += task.charged
    costs = {record["model"]: record.get("spent_uc", 0) for record in api.costs(DESTINATION).iter_records()}
    assert Counter(costs) == expected, "`costs` differs from the books"


def _assert_spend(model, summary, skus, results):
    """`spent` covers every task that was bought for the present input of the rows `skus`."""
    requests = {slot: request for slot, request in model.get_photo_requests().items() if slot.sku in skus}

    owners = model.owners | {result.task: slot for slot, result in results.items() if result.task}
    tasks = [task for task in model.books.tasks if task.charged]
    owned = [(task, owners[task]) for task in tasks if requests.get(owners.get(task)) == get_request(task)]
    # A redone task may count for an equal row that has replaced the task's own.
    redone = [
        (task, slot)
        for task in model.redone_tasks
        for slot, request in requests.items()
        if request == get_request(task)
    ]
    required, permitted = {task for task, _ in owned}, {task for task, _ in owned + redone}
    for photo, slot in owned + redone:
        clips = {task for task in tasks if get_request(task) == _get_clip_request(model, slot.sku, photo)}
        permitted |= clips
        select = model.get_settings(slot).select
        required |= {
            clip
            for clip in clips
            if (photo, slot) in owned and (clip in owners or model.clip_rules.get(clip) == select)
        }
    spent = sum(summary.spent.values())
    minimum, maximum = _sum_charges(required), _sum_charges(permitted)
    assert minimum <= spent <= maximum, f"{spent} UC is reported, and the books have {minimum} to {maximum}"
    assert sum(summary.destination_spent.values()) == _sum_charges(model.books.tasks)


def assert_exports_are_safe(model, step, results):
    """A published file goes only when it was replaced, rejected or dropped. No unnamed cell reaches the target."""
    if not (export := step.export):
        return
    before, after = hash_objects(export.objects_before), hash_objects(export.objects)
    exported = [slot for slot, result in results.items() if result.task and result.task.sha256s[0] in after]
    for task, slot in model.exported_slots.items():
        if (sha256 := task.sha256s[0]) not in before or sha256 in after:
            continue
        # After a change to `select: all`, a row's only clip is in the slot of its photo.
        slots = [slot] + [
            owner._replace(step=slot.step)
            for photo, owner in model.owners.items()
            if photo.sha256s == task.reference_sha256s
        ]
        is_replaced = any(
            other in slots or (export.has_one_file_per_step and other[:2] == slot[:2]) for other in exported
        )
        is_dropped = slot not in results
        assert is_replaced or is_dropped or model.is_rejected(task, model.get_settings(slot)), (
            f"{before[sha256]} of {slot} was removed"
        )
        assert export.options["delete"] or before[sha256] in export.objects, "a file went without `delete`"
    for slot, result in results.items():
        photos = [photo for other, photo in results.items() if other[:2] == (slot.sku, "photo")]
        is_ready = result.line["status"] == "stored" and result.line["selected"]
        if is_ready and all(photo.line["status"] != "pending_checks" for photo in photos):
            assert slot in exported, f"{slot} was not exported"
    named = export.options.get("metadata", ())
    secrets = [
        PRIVATE_PREFIX,
        *["photo of", "of mug"] * ("prompt" not in named),
        *['"mug"'] * ("meta.subject" not in named),
    ]
    for key, body in export.objects.items():
        assert not any(text in key or text.encode() in body for text in secrets), f"{key} has an unnamed cell"


def assert_advice_is_sound(model, step, results):
    """Every command that a report advises can be run as printed, and buys nothing needless."""
    for command in step.advised_commands:
        name, function = parse_command(command)
        assert function.args[0] == DESTINATION, command
        if name == "redo":
            known_ids = {result.line[column] for result in results.values() for column in ("id", "row_id")}
            assert set(function.args[1:]) <= known_ids, f"{command} has a placeholder"
    if step.advised_redo_slots is None:
        return
    assert step.advised_redo_slots, "the advised `redo` marked nothing"
    for slot in step.advised_redo_slots:
        has_choice = slot.step == "photo" and model.get_settings(slot).select != "all"
        is_rejected = model.previous_results[slot].line["status"] == "rejected"
        rivals = [
            result.line
            for other, result in model.previous_results.items()
            if other[:2] == slot[:2]
            and (
                has_choice
                or other == slot
                or (slot.step == "photo" and other.size == slot.size and is_rejected)
            )
        ]
        assert all(line["status"] != "stored" for line in rivals), (
            f"{slot} is marked, and its row has a result"
        )
        assert MODERATED_MARKER not in model.rows[slot.sku][0].subject, f"{slot} would be refused again"


def _get_clip_request(model, sku, photo_task):
    row, settings = model.rows[sku]
    return Request(settings.get_clip_prompt(row.subject), parent_sha256=photo_task.sha256s[0])


def _sum_charges(tasks):
    return sum(task.charged for task in tasks)


PROPERTIES = (
    assert_only_changes_are_bought,
    assert_nothing_moves,
    assert_amounts_match_books,
    assert_exports_are_safe,
    assert_advice_is_sound,
)
