"""Downloads on a real cluster: a scheduler here, and workers in processes of their own."""

import contextlib
import sys

import dask
import distributed
import pytest
from distributed.diagnostics.plugin import SchedulerPlugin
from prefect_dask import DaskTaskRunner

from evolink_flows import InputError, bulk_generate
from evolink_flows.cli.local_prefect import run_in_background
from evolink_flows.storage import open_store
from tests.integration.deployments.harness import Run, run_in_thread
from tests.support.jobs import make_image_rows, read_results
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.xdist_group("flows"), pytest.mark.usefixtures("server")]

NO_WORKER_MESSAGE = "no available worker. Downloading locally"
FALLBACK_MESSAGE = "because the cluster failed"


class TaskSpecRecorder(SchedulerPlugin):
    """Records every task that the scheduler sends to a worker."""

    def __init__(self, scheduler):
        self.scheduler, self.sent = scheduler, b""

    def transition(self, key, start_run, finish, *args, **kwargs):
        if finish == "processing":
            self.sent += distributed.protocol.pickle.dumps(self.scheduler.tasks[key].run_spec)


def test_files_are_stored_without_workers_and_after_worker_or_scheduler_failure(
    create_account, tmp_path, monkeypatch
):
    account, later, workerless = create_account(), create_account(), create_account()
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(
            distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        )
        scheduler, address = cluster.scheduler, cluster.scheduler_address
        scheduler.add_plugin(recorder := TaskSpecRecorder(scheduler))
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--host", "127.0.0.1"]
        command += ["--no-nanny", "--no-dashboard", "--nthreads", "4", "--local-directory", str(tmp_path)]
        with monkeypatch.context() as patch:
            patch.setattr("evolink_flows.orchestration.cluster.NO_WORKER_TIMEOUT_SECONDS", 0)
            assert bulk_generate(make_image_rows(1), yes=True, dask=address, **workerless.flow_parameters).ok
        Run.find_latest(workerless).wait_for_log(NO_WORKER_MESSAGE)
        workers = {
            name: stack.enter_context(
                run_in_background([*command, "--name", name], {}, tmp_path / f"{name}.log")
            )
            for name in ("one", "two")
        }
        wait_until(lambda: len(scheduler.workers) == 2)

        account.sandbox.faults.media_stalled = 1
        future = run_in_thread(
            bulk_generate, make_image_rows(1), yes=True, dask=address, **account.flow_parameters
        )
        wait_until(lambda: account.sandbox.faults.media_stalled == 0 or future.done())
        assert not future.done(), future.result()
        (busy,) = [worker.name for worker in scheduler.workers.values() if worker.processing]
        workers[busy].kill()
        assert future.result().counts == {"stored": 1}
        assert FALLBACK_MESSAGE not in Run.find_latest(account).wait_for_log("Finished in state Completed")
        on_dask = bulk_generate.with_options(task_runner=DaskTaskRunner(address=address))
        assert on_dask(make_image_rows(40), yes=True, **account.flow_parameters).counts == {"stored": 40}
        assert FALLBACK_MESSAGE not in Run.find_latest(account).wait_for_log("Finished in state Completed")

        # The last worker dies during a download, and then the scheduler does during another.
        workerless.sandbox.faults.media_stalled = 1
        future = run_in_thread(
            bulk_generate, make_image_rows(2), yes=True, dask=address, **workerless.flow_parameters
        )
        wait_until(lambda: workerless.sandbox.faults.media_stalled == 0 or future.done())
        with monkeypatch.context() as patch:
            patch.setattr("evolink_flows.orchestration.cluster.NO_WORKER_TIMEOUT_SECONDS", 0)
            for worker in workers.values():
                worker.kill()
            assert (future.result().counts, workerless.books.paid_calls) == ({"stored": 2}, 2)
        stack.enter_context(run_in_background([*command, "--name", "three"], {}, tmp_path / "three.log"))
        Run.find_latest(workerless).wait_for_log(NO_WORKER_MESSAGE)
        wait_until(lambda: scheduler.workers)

        later.sandbox.faults.media_stalled = 1
        future = run_in_thread(
            bulk_generate, make_image_rows(1), yes=True, dask=address, **later.flow_parameters
        )
        wait_until(lambda: later.sandbox.faults.media_stalled == 0 or future.done())
        stack.enter_context(dask.config.set({"distributed.comm.timeouts.connect": "1s"}))
    assert future.result().counts == {"stored": 1}
    Run.find_latest(later).wait_for_log(FALLBACK_MESSAGE)

    stored = [
        file["sha256"]
        for row in read_results(open_store(account.destination)).values()
        for file in row["files"]
    ]
    assert sorted(stored) == sorted(sha for task in account.books.tasks for sha in task.sha256s)
    assert (account.books.paid_calls, len(account.media_keys), later.books.paid_calls) == (40, 40, 1)
    assert b"CheckRequest" in recorder.sent
    for result in read_results(open_store(account.destination)).values():
        assert {"name": "decode", "status": "passed"}.items() <= result["checks"][0].items()
    assert account.sandbox.base_url.encode() in recorder.sent
    assert account.key.encode() not in recorder.sent
    assert account.books.media_credentials == []


def test_unusable_cluster_is_refused_before_submission(account, tmp_path):
    parameters = {"dask": "tcp://127.0.0.1:9", "yes": True, "credentials": account.block}
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
        pytest.raises(InputError, match=r"The cluster cannot download: .*127\.0\.0\.1:9"),
    ):
        bulk_generate(make_image_rows(1), account.destination, **parameters)
    assert "Traceback" not in Run.find_latest(account).wait_for_log("Finished in state Failed")
    with pytest.raises(InputError, match="need an s3:// destination"):
        bulk_generate(make_image_rows(1), tmp_path, **parameters)
    assert account.books.paid_calls == 0
