"""What the user meant, derived from their actions and the sandbox's books. It uses none of the product's code."""

import hashlib
import re
from dataclasses import dataclass, field

from tests.simulation.user_histories.table import Request, Slot, passes_check


@dataclass
class Export:
    options: dict
    has_one_file_per_step: bool
    """The name template does not tell candidates apart."""
    objects_before: dict
    objects: dict
    """Of the target, by key."""


@dataclass
class Step:
    """One action of the user's, and what it printed."""

    new_tasks: list = field(default_factory=list)
    """The tasks that were charged during the action."""
    run_rows: list = field(default_factory=list)
    settings: object = None
    is_partial: bool = False
    is_finished: bool = False
    """A run that no timeout or outage cut short."""
    is_settled: bool = False
    """A run that left no task running."""
    is_audited: bool = False
    """`status` and `costs` are read too, which takes too long for every step."""
    advised_commands: list = field(default_factory=list)
    summary: object = None
    quote: object = None
    export: Export | None = None
    advised_redo_slots: list | None = None
    """The slots that an advised `redo` marked."""


class Model:
    """`rows`, `verdicts` and `redone_tasks` include the latest step. `record_results` updates the rest."""

    def __init__(self, books):
        self.books = books
        self.rows = {}
        """By SKU: each row that has not left, with the settings of its last run."""
        self.verdicts = {}
        """By task, oldest first."""
        self.redone_tasks = set()
        self.redo_marks = set()
        """The slots, each with its request, whose replacement the user has asked for."""
        self.owners = {}
        """By photo task: the slot that it belongs to, even after that has left."""
        self.choices = {}
        """By SKU: the task that was selected at the row's last run, and the rule that selected it."""
        self.new_acceptances = []
        """The tasks accepted since the last run, oldest first."""
        self.clip_rules = {}
        """By clip task: the `select` rule under which it was last a result. Another rule has other generations."""
        self.exported_slots = {}
        """By task: the slot whose result it was when it was last exported."""
        self.previous_results = {}

    def record_run(self, step):
        if not step.is_partial:
            self.rows = {}
        self.rows |= {row.sku: (row, step.settings) for row in step.run_rows}

    def record_verdict(self, task, verdict):
        self.verdicts.pop(task, None)
        self.verdicts[task] = verdict
        self.new_acceptances += [task] * (verdict == "accept")

    def record_redo(self, slot, task):
        if task:
            self.redone_tasks.add(task)
        if slot.step == "photo":
            self.redo_marks.add((slot, self.get_photo_requests()[slot]))

    def record_results(self, step, results):
        """Adopt what the properties leave to the product: who gets a new or spare result, and a first choice."""
        requests = self.get_photo_requests()
        for slot, request in requests.items():
            if slot in results and (task := results[slot].task):
                self.redo_marks.discard((slot, request))
                if requests.get(self.owners.get(task)) != request:
                    self.owners[task] = slot
        self.previous_results = results
        self.clip_rules |= {
            result.task: self.get_settings(slot).select
            for slot, result in results.items()
            if slot.step == "clip"
        }
        if step.export:
            hashes = hash_objects(step.export.objects)
            self.exported_slots |= {
                result.task: slot
                for slot, result in results.items()
                if result.task and result.task.sha256s[0] in hashes
            }
        if step.summary:
            self._record_choices(results, requests)

    def _record_choices(self, results, requests):
        self.new_acceptances = []
        # A candidate that is marked for redo may still win a choice that has lapsed.
        open_skus = {slot.sku for slot, request in self.redo_marks if requests.get(slot) == request}
        choices = {
            slot.sku: (result.task, self.get_settings(slot).select)
            for slot, result in results.items()
            if slot.step == "photo" and result.line["selected"]
        }
        self.choices = {
            sku: choice
            for sku, choice in choices.items()
            if sku not in open_skus or choice == self.choices.get(sku)
        }

    def get_settings(self, slot):
        return self.rows[slot.sku][1]

    def get_photo_requests(self):
        """Return the request of each photo of the current rows, by slot."""
        return {
            slot: request
            for row, settings in self.rows.values()
            for slot, request in settings.list_photo_requests(row).items()
        }

    def list_owned_tasks(self, requests):
        """Return the task of each slot of `requests` that owns one for its request."""
        return {
            slot: task
            for task, slot in self.owners.items()
            if task not in self.redone_tasks and requests.get(slot) == get_request(task)
        }

    def list_expected_choices(self, sku, results):
        """Return the photo tasks that the row must pass on. Where the user has no preference, the product's stand."""
        settings = self.rows[sku][1]
        tasks = [
            result.task for slot, result in results.items() if slot[:2] == (sku, "photo") and result.task
        ]
        usable = [task for task in tasks if not self.is_rejected(task, settings)]
        selected = [task for task in list_selected_tasks(sku, results) if task in usable]
        if settings.select == "all":
            return selected
        if settings.select == "manual":
            return [task for task in self.verdicts if task in usable][-1:]
        previous, previous_rule = self.choices.get(sku, (None, None))
        kept = [previous] * (previous in usable and previous_rule == settings.select)
        if kept and self.verdicts.get(previous) == "accept":
            return kept
        return [task for task in self.new_acceptances if task in usable][-1:] or kept or selected[:1]

    def is_rejected(self, task, settings):
        if verdict := self.verdicts.get(task):
            return verdict == "reject"
        return settings.has_check and not is_clip(task) and not passes_check(task.sha256s[0])


@dataclass(frozen=True)
class Result:
    line: dict
    """Of `results.jsonl`."""
    task: object
    """The charged task that the line names, or None."""


def read_results(simulation):
    """Return the destination's results by slot."""
    tasks = {task.id: task for task in simulation.books.tasks if task.charged}
    results = {}
    for line in simulation.read_results().values():
        size, candidate = re.search(r"size=([\d:]+)", line["id"]), re.search(r"#(\d)", line["id"])
        slot = Slot(
            line["meta"]["sku"],
            "clip" if line["step"].startswith("clip") else "photo",
            size and size[1],
            int(candidate[1]) if candidate else 1,
        )
        assert slot not in results, f"{slot} is listed twice"
        results[slot] = Result(line, tasks.get(line["task_id"]))
    return results


def list_selected_tasks(sku, results):
    return [
        result.task
        for slot, result in results.items()
        if slot[:2] == (sku, "photo") and result.line["selected"]
    ]


def hash_objects(objects):
    """Return the key of each image, by its hash."""
    return {hashlib.sha256(body).hexdigest(): key for key, body in objects.items() if key.endswith(".png")}


def is_clip(task):
    return task.input["prompt"].startswith("clip")


def get_request(task):
    if is_clip(task):
        return Request(task.input["prompt"], parent_sha256=task.reference_sha256s[0])
    return Request(task.input["prompt"], task.input.get("size"))
