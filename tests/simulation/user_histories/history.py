"""One seeded history of a user's edits, verdicts, runs and exports, with the properties asserted after each step."""

import random
import tempfile
import uuid
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

from evolink_flows import api, export
from evolink_flows.core.errors import InputError
from evolink_flows.report.quote import render_quote
from evolink_flows.report.summary import render_summary
from evolink_flows.sandbox.samples import DEFAULT_DIMENSIONS
from tests.simulation.simulation import Simulation
from tests.simulation.user_histories.commands import (
    DESTINATION,
    TARGET,
    execute_command,
    list_advised_commands,
    redirect_api,
)
from tests.simulation.user_histories.model import Export, Model, Step, hash_objects, read_results
from tests.simulation.user_histories.properties import PROPERTIES
from tests.simulation.user_histories.table import MODERATED_MARKER, PHOTO_MODEL, Table


def run_history(seed, properties=PROPERTIES):
    """Return the finished history. Raise AssertionError if a property is violated."""
    history = History(seed, properties)
    random.seed(seed)  # The jitter of retries uses the global generator.
    with (
        mock.patch(
            "uuid.uuid4", side_effect=lambda: uuid.UUID(int=history.simulation.random.getrandbits(128))
        ),
        mock.patch.dict(DEFAULT_DIMENSIONS, image=(64, 64)),
        mock.patch("evolink_flows.report.publishing.GalleryWriter", _NullGalleryWriter),
        redirect_api(history.simulation, history.target_objects),
    ):
        try:
            history.run_actions()
        except Exception as error:
            error.add_note("\n".join(history.log))
            raise
    return history


class _NullGalleryWriter:
    def __init__(self, *arguments, **options):
        pass

    def __getattr__(self, name):
        return lambda *arguments, **options: None


class History:
    def __init__(self, seed, properties):
        # The user's generator is separate, so that a change to the product's requests changes few histories.
        self.random = random.Random(seed)
        self.simulation = Simulation(seed, min_seconds=0, max_seconds=0)
        self.table, self.model = Table(self.random), Model(self.simulation.books)
        self.target_objects = {}
        self.events, self.log = Counter(), []
        self._properties, self._results = properties, {}
        self._task_count, self._advised_commands = 0, []
        self._has_sku_names = self.random.random() < 0.5

    def run_actions(self):
        actions = [
            *[self._edit_and_run] * 4,
            *[self._review_result] * 5,
            *[self._run_matching_rows, self._run_trial_table, self._redo_generation] * 2,
            *(self._redo_row, self._reject_row),
        ]
        has_exports = self.random.random() < 0.5
        self._run_table()
        for _ in range(self.random.randint(2, 4)):
            if has_exports and (not self.target_objects or self.random.random() < 0.4):
                self._export_results()
            can_repair = not self.table.settings.is_pipeline and self._list_moderated_rows()
            advice = [self._follow_advice] * 8 * bool(self._advised_commands)
            self.random.choice([*actions, *advice, *[self._repair_failed_rows] * 8 * bool(can_repair)])()
        self._edit_and_run()
        if has_exports:
            self._export_results()

    def _finish_step(self, step):
        tasks = self.simulation.books.tasks
        step.new_tasks = [task for task in tasks[self._task_count :] if task.charged]
        self._task_count, self._results = len(tasks), read_results(self.simulation)
        self.log += [
            f"    {slot.sku} {result.line['id']} {result.line['status']}"
            f"{f' task {tasks.index(result.task)}' if result.task else ''}{' selected' * result.line['selected']}"
            for slot, result in self._results.items()
        ]
        step.is_audited = self.random.random() < 0.2
        self._advised_commands = [
            command for command in step.advised_commands if command.split()[1] != "view"
        ]
        for assert_property in self._properties:
            assert_property(self.model, step, self._results)
        self.model.record_results(step, self._results)

    def _record_event(self, name, *details):
        self.events[name] += 1
        self.log.append(" ".join(map(str, [name, *details])))

    def _edit_table(self, *, is_partial):
        for _ in range(self.random.choice([1, 1, 2, 3])):
            edit = self.random.choice(self.table.list_edits(is_partial=is_partial))
            self._record_event(edit.__name__)
            edit()

    def _run_table(self, listed_rows=None, run_rows=None, **options):
        rows = listed_rows or list(self.table.rows)
        step = Step(run_rows=run_rows or rows, is_partial=bool(options))
        self._record_event("run", options, rows, self.table.settings)
        self._run_step(step, self.table.build_cells(rows), options | self.table.build_options())

    def _run_step(self, step, source, options):
        simulation, sandbox_options = self.simulation, self.simulation.sandbox.options
        step.settings = self.table.settings
        self.model.record_run(step)
        (fault,) = self.random.choices([None, "task failure", "outage", "timeout"], [16, 2, 1, 1])
        if fault:
            self._record_event(fault)
        step.is_finished = fault in (None, "task failure")
        simulation.faults.task_failure = int(fault == "task failure")
        simulation.faults.failing_model = PHOTO_MODEL if fault == "outage" else ""
        simulation.faults.failing_model_code = "service_error"
        sandbox_options.min_seconds = sandbox_options.max_seconds = 6 * (fault == "timeout")
        step.summary = simulation.run(source, **options, **{"timeout": 3} if fault == "timeout" else {})
        step.quote = simulation.observer.quotes[0]
        step.is_settled = fault != "timeout"
        for document in (render_quote(step.quote), render_summary(step.summary)):
            step.advised_commands += list_advised_commands(document)
        if not step.is_settled:
            step.advised_commands = [*filter(lambda command: " redo " not in command, step.advised_commands)]
            simulation.collect()
        self._finish_step(step)

    def _choose_result(self):
        """Return a slot that has a paid result, and that result."""
        paid = [(slot, result) for slot, result in self._results.items() if result.task]
        photos = [(slot, result) for slot, result in paid if slot.step == "photo"]
        return self.random.choice(paid + photos) if paid else (None, None)

    def _list_moderated_rows(self):
        skus = {slot.sku for slot, result in self._results.items() if result.line["status"] == "failed"}
        return [
            row for row, _ in self.model.rows.values() if row.sku in skus and MODERATED_MARKER in row.subject
        ]

    # The actions of a history.

    def _edit_and_run(self):
        self._edit_table(is_partial=False)
        self._run_table()

    def _run_matching_rows(self):
        self._edit_table(is_partial=True)
        rows = list(self.table.rows)
        indexes = sorted(self.random.sample(range(len(rows)), self.random.randint(1, len(rows))))
        patterns = [rows[index].id or str(index + 1) for index in indexes]
        self._run_table(rows, [rows[index] for index in indexes], only=patterns)

    def _run_trial_table(self):
        self._edit_table(is_partial=True)
        rows = self.table.rows
        self._run_table(self.random.sample(rows, self.random.randint(1, min(2, len(rows)))), only=["*"])

    def _repair_failed_rows(self):
        """Correct the prompts in `failed.csv` and in the table, as the documentation says."""
        table, moderated_rows = self.table, self._list_moderated_rows()
        failed_rows = [
            self.model.rows[slot.sku]
            for slot, result in self._results.items()
            if result.line["status"] == "failed"
        ]
        if any(row not in moderated_rows or settings != table.settings for row, settings in failed_rows):
            return
        repaired = {
            row: replace(row, subject=row.subject.removesuffix(MODERATED_MARKER)) for row in moderated_rows
        }
        table.rows = [repaired.get(row, row) for row in table.rows]
        rows = list(repaired.values())
        self._record_event("run failed.csv", rows)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "failed.csv")
            path.write_bytes(self.simulation.objects["failed.csv"].replace(MODERATED_MARKER.encode(), b""))
            step = Step(run_rows=rows, is_partial=True)
            self._run_step(step, str(path), table.build_options(for_failed_csv=True))

    def _review_result(self):
        slot, result = self._choose_result()
        if not slot:
            return
        verdict = self.random.choice(["accept", "accept", "reject"])
        self._record_event(verdict, result.line["id"])
        api.review(DESTINATION, reviewer="reviewer", **{verdict: result.line["id"]})
        self.model.record_verdict(result.task, verdict)
        self._finish_step(Step())

    def _redo_generation(self):
        slot, result = self._choose_result()
        if not slot:
            return
        self._record_event("redo", result.line["id"])
        api.redo(DESTINATION, result.line["id"])
        self.model.record_redo(slot, result.task)
        self._finish_step(Step())

    def _redo_row(self):
        slot, result = self._choose_result()
        if not slot:
            return
        self._record_event("redo row", result.line["row_id"])
        api.redo(DESTINATION, result.line["row_id"])
        for other, other_result in self._results.items():
            if other[:2] == (slot.sku, "photo"):
                self.model.record_redo(other, other_result.task)
        self._finish_step(Step())

    def _reject_row(self):
        slot, result = self._choose_result()
        if not slot:
            return
        self._record_event("reject row", result.line["row_id"])
        api.review(DESTINATION, reviewer="reviewer", reject=result.line["row_id"])
        for other, other_result in self._results.items():
            if other.sku == slot.sku and other_result.task:
                self.model.record_verdict(other_result.task, "reject")
        self._finish_step(Step())

    def _follow_advice(self):
        """Run a command that the last step printed. `view` serves the gallery, which `_review_result` stands for."""
        command, step = self.random.choice(self._advised_commands), Step()
        name = command.split()[1]
        self._record_event(f"advised {name}", command)
        if name == "collect":
            self.simulation.collect()
        elif (output := execute_command(command)) and name == "redo":
            step.advised_redo_slots = [
                slot for slot, result in self._results.items() if result.line["id"] in output["marked"]
            ]
            for slot in step.advised_redo_slots:
                self.model.record_redo(slot, self._results[slot].task)
        self._finish_step(step)

    def _export_results(self):
        options = {"delete": self.random.random() < 0.7}
        if self.random.random() < 0.2:
            options["metadata"] = [self.random.choice(["prompt", "meta.subject"])]
        has_one_file_per_step = self._has_sku_names and all(
            settings.select != "all" or len(settings.list_photo_requests(row)) == 1
            for row, settings in self.model.rows.values()
        )
        if self._has_sku_names:
            options["name"] = "{meta.sku}/{step}.{ext}" if has_one_file_per_step else "{meta.sku}/{id}.{ext}"
        self._record_event("export", options)
        objects_before = dict(self.target_objects)
        try:
            export(DESTINATION, TARGET, **options)
        except InputError as error:
            if "force=True" not in str(error):
                raise
            self._record_event("advised force")
            assert self.target_objects == objects_before, "a refused export changed the target"
            export(DESTINATION, TARGET, **options, force=True)
        self.log.append(f"    {hash_objects(self.target_objects).values()}")
        self._finish_step(
            Step(export=Export(options, has_one_file_per_step, objects_before, self.target_objects))
        )
