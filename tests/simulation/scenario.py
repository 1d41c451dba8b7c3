"""One seeded history of runs, crashes, faults, edits and verdicts."""

import asyncio
import contextlib
import functools
import random
import uuid
from collections import Counter
from typing import NamedTuple
from unittest import mock

from evolink_flows.core.clock import HOUR
from evolink_flows.core.errors import EvolinkFlowsError, StorageError
from evolink_flows.core.plan import ApprovalDecision
from evolink_flows.engine.operations.redo import redo_generations
from evolink_flows.engine.operations.review import VerdictRequest, record_verdicts
from evolink_flows.engine.queries.generations import iter_generations
from evolink_flows.providers import PROVIDER_NAMES
from evolink_flows.sandbox import Faults
from tests.simulation import invariants
from tests.simulation.simulation import Simulation
from tests.simulation.workload import Workload

FAULT_RATES = [
    *("hang_up_after_billing_rate", "hang_up_before_billing_rate", "error_after_launch_rate"),
    *("error_before_launch_rate", "outcome_unknown_rate", "rate_limited_rate", "task_failure_rate"),
    *("poll_error_rate", "media_forbidden_rate", "media_cut_short_rate", "media_html_rate"),
    *("proxy_error_after_billing_rate", "media_truncated_rate", "late_charge_rate", "poll_html_401_rate"),
    *("result_blank_rate", "result_placeholder_rate", "mcp_restart_rate"),
]


class GrantedApproval(NamedTuple):
    created_at: float
    prompts: set[str]
    limit: int


def get_provider_name(seed):
    return PROVIDER_NAMES[[0, 0, 0, 1, 2][seed % 5]]


def run_scenario(seed):
    """Return the finished scenario. Raise AssertionError if a guarantee is violated."""
    scenario = Scenario(seed)
    random.seed(seed)  # The jitter of retries uses the global generator.
    with mock.patch("uuid.uuid4", side_effect=lambda: uuid.UUID(int=scenario.random.getrandbits(128))):
        try:
            scenario.run_actions()
            scenario.run_without_faults()
        finally:
            invariants.assert_paid_once(scenario)
        scenario.assert_invariants()
    return scenario


class Scenario:
    def __init__(self, seed):
        self.simulation = Simulation(seed, get_provider_name(seed), submit_latency_seconds=0.1)
        self.random = self.simulation.random
        self.workload = Workload(self.random, self.simulation.provider)
        self.markup = self.random.choice([1, 1, 1, 1.6])
        self.events = Counter(pipelines=self.workload.is_pipeline)
        self.processes = []
        self.approvals = {}
        self.repurchase_counts = Counter()
        """By prompt: the redos and the reviewer's rejections, each of which permits another purchase."""
        self.rejected_prompts = set()
        self._do_errors_stick = self.random.random() < 0.3
        self._rates = {name: self.random.choice([0, 0.01, 0.04]) for name in ("kill", "freeze", "store")}

    def run_actions(self):
        simulation, random = self.simulation, self.random
        simulation.faults.reservation_factor = self.markup
        simulation.sandbox.options.mcp_batch_records = random.random() < 0.8
        simulation.faults.errors_stick_to_key = self._do_errors_stick
        for name in random.sample(FAULT_RATES, random.randint(0, 5)):
            setattr(simulation.faults, name, random.choice([0.1, 0.3, 0.6]))
        simulation.faults.hang_up_after_billing = random.randint(0, 1)
        if self._do_errors_stick:
            simulation.faults.error_after_launch = random.randint(0, 2)
        simulation.on_step = self._inject_fault
        actions = [
            *[self._start_run] * 5,
            *[self._stop_process_during_submission] * 2,
            *(self._start_concurrent_runs, self._retry_run, self._start_collector, self._interrupt_process),
            *(self._edit_row, self._advance_clock, self._change_api_key, self._exhaust_balance),
            *(
                self._truncate_batches,
                self._redo_generation,
                self._review_generation,
                self._toggle_model_outage,
            ),
        ]
        first_action = random.choice([self._start_run, self._stop_process_during_submission])
        for action in [first_action, *random.choices(actions, k=random.randint(2, 7))]:
            action()
            simulation.wait(random.choice([0, 0.2, 0.5, 1, 3, 20]))
        simulation.scheduler.advance()

    def run_without_faults(self):
        simulation = self.simulation
        simulation.on_step = lambda process, step: None
        simulation.sandbox.faults = simulation.faults = Faults()
        simulation.wait(120)
        # An open circuit and a changed selection each leave generations to the next quote.
        for _ in range(3):
            if "pending" not in self._run_approved().counts:
                break

    def assert_invariants(self):
        simulation = self.simulation
        ledger = simulation.read_ledger()
        attempts, task_count = list(ledger.iter_attempts()), len(simulation.books.tasks)
        invariants.assert_replays_are_safe(self)
        invariants.assert_no_unexpected_errors(self)
        invariants.assert_snapshot_matches_journal(ledger, simulation.read_ledger(use_snapshot=False))
        invariants.assert_purchases_are_approved(self, attempts)
        invariants.assert_no_paid_result_is_lost(self, attempts)
        invariants.assert_parents_are_usable(self)
        invariants.assert_results_are_final(self)
        self._run_approved()
        assert len(simulation.books.tasks) == task_count, "a rerun bought a task"

    def can_stay_unknown(self, prompt):
        has_no_replay = self.simulation.provider == "morphic" or self._do_errors_stick or "[reject]" in prompt
        return has_no_replay or self.events["day passed"] or self.events["key changed"]

    def _inject_fault(self, process, step):
        if step.startswith(("read", "list")):
            return
        if self.random.random() < self._rates["kill"]:
            self.events["killed"] += 1
            process.kill()
        elif self.random.random() < self._rates["freeze"]:
            self.events["frozen"] += 1
            process.freeze(self.random.choice([5, 15, 30]))
        elif "put" in step and self.random.random() < 3 * self._rates["store"]:
            self.events["store failed"] += 1
            raise StorageError("The store's response was lost.")

    async def _decide_randomly(self, observer, plan):
        await asyncio.sleep(self.random.choice([0, 0, 2, 15]))
        if (sample := self.random.random()) < 0.1:
            return ApprovalDecision()
        return await self._approve_plan(
            observer, plan, int(plan.limit * self.random.random()) if sample < 0.3 else None
        )

    async def _approve_plan(self, observer, plan, limit=None):
        prompts = {entry.row.input["prompt"] for entry in observer.list_pending(plan)}
        earlier = self.approvals.get(plan.id, GrantedApproval(self.simulation.get_time(), prompts, 0))
        self.approvals[plan.id] = earlier._replace(
            limit=max(earlier.limit, plan.limit if limit is None else limit)
        )
        return ApprovalDecision(approve=True, limit=limit)

    async def _select_candidates(self, request):
        async with self.simulation.open_destination() as destination:
            await destination.ledger.load_index()
            plan = await destination.ledger.plans.load_plan(request.plan.id)
            states = iter_generations(destination.ledger, plan, self.simulation.get_time)
            rows = {}
            for state in filter(lambda state: state.step.select == "manual" and state.is_usable, states):
                rows.setdefault(state.row.id.partition("/")[0], []).append(state)
            unselected = [
                row for row in rows.values() if all(each.attempts[0].verdict != "accept" for each in row)
            ]
            await self._record_verdicts(
                destination, [self.random.choice(row) for row in unselected], "accept"
            )

    async def _record_verdicts(self, destination, states, verdict):
        requests = [VerdictRequest(state.row.id, verdict, state.attempts[0].id) for state in states]
        await record_verdicts(destination, requests, "reviewer")

    def _start_process(self, decide, **options):
        options |= self.workload.build_options()
        process = self.simulation.start(list(self.workload.rows), select=self._select_candidates, **options)
        process.observer.decision = functools.partial(decide, process.observer)
        return process

    def _run_approved(self):
        return self.simulation.finish(self._start_process(self._approve_plan, max_cost=10_000))

    def _run_operation(self, operation, predicate=None):
        """Run `operation(destination, state)` on a random generation, without injected faults."""

        async def run_on_generation(destination, _):
            await destination.ledger.load_index()
            plan = await destination.ledger.load_current_plan()
            if states := list(
                filter(predicate, iter_generations(destination.ledger, plan, self.simulation.get_time))
            ):
                await operation(destination, self.random.choice(states))

        with mock.patch.object(self.simulation, "on_step"), contextlib.suppress(EvolinkFlowsError):
            self.simulation.run_at_destination(run_on_generation)

    # The actions of a history.

    def _start_run(self, run=None):
        options = {
            "max_in_flight": self.random.choice([1, 2, 100]),
            "timeout": self.random.choice([2, 90, 90, 90]),
            "pilot": 1 if self.random.random() < 0.1 else None,
        }
        self.processes.append(self._start_process(self._decide_randomly, run=run, **options))

    def _stop_process_during_submission(self):
        """Random faults seldom occur between a paid request and its response."""
        simulation = self.simulation
        call_count = simulation.books.paid_calls + self.random.choice([0, 0, 3])
        self._start_run()
        process = self.processes[-1]
        simulation.scheduler.advance(60, until=lambda: simulation.books.paid_calls > call_count)
        if process in simulation.scheduler.processes:
            event = self.random.choice(["killed", "frozen"])
            self.events[event] += 1
            process.kill() if event == "killed" else process.freeze(self.random.choice([20, 60]))
            self.random.choice(
                [self._advance_clock, self._start_run, self._start_collector, self._change_api_key]
            )()

    def _start_concurrent_runs(self):
        for _ in range(3):
            self._start_run()

    def _retry_run(self):
        self._start_run(self.random.choice(self.processes).run)

    def _start_collector(self):
        self.processes.append(self.simulation.start(None, timeout=90))

    def _interrupt_process(self):
        if processes := self.simulation.scheduler.processes:
            self.events["interrupted"] += 1
            self.random.choice(processes).interrupt()

    def _edit_row(self):
        self.events["edited"] += 1
        self.workload.edit_row()

    def _advance_clock(self):
        """No process runs during the interval, as on a suspended machine."""
        self.simulation.scheduler.time += self.random.choice([2, 22.9, 25, 25]) * HOUR
        self.events["day passed"] += self.simulation.scheduler.time > 23 * HOUR

    def _change_api_key(self):
        self.events["key changed"] += 1
        self.simulation.api_key = self.random.choice(["sk-first", "sk-second"])

    def _exhaust_balance(self):
        task_count = len(self.simulation.books.tasks)
        self.simulation.faults.out_of_balance_after = task_count + self.random.randint(0, 2)
        self.simulation.faults.wallet_cooldown = self.random.randint(0, 1)

    def _truncate_batches(self):
        faults = self.simulation.faults
        faults.mcp_batch_cut_after, faults.mcp_batch_unknown_items, faults.morphic_partial_launch = 1, 1, 1

    def _toggle_model_outage(self):
        faults = self.simulation.faults
        faults.failing_model = "" if faults.failing_model else "z-image-turbo"
        faults.failing_model_code = "service_error"

    def _redo_generation(self):
        async def redo(destination, state):
            await destination.acquire_lease()
            # The plan may have changed while the lease was awaited.
            plan = await destination.ledger.load_current_plan()
            states = iter_generations(destination.ledger, plan, self.simulation.get_time)
            self.repurchase_counts.update(
                each.row.input["prompt"] for each in states if each.row.id == state.row.id
            )
            await redo_generations(destination, [state.row.id])
            self.events["redos"] += 1

        self._run_operation(redo)

    def _review_generation(self):
        async def review(destination, state):
            verdict = self.random.choice(["accept", "reject"])
            if verdict == "reject":
                self.repurchase_counts[state.row.input["prompt"]] += 1
                self.rejected_prompts.add(state.row.input["prompt"])
            await self._record_verdicts(destination, [state], verdict)
            self.events["verdicts"] += 1

        self._start_run()
        self.simulation.wait(15)
        self._run_operation(review, lambda state: state.status == "stored")
