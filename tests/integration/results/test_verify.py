import json
import time

from evolink_flows import read_results, verify
from tests.integration.results.helpers import (
    flip_byte,
    get_stored_path,
    make_products,
    run_rows,
    snapshot_files,
)


def list_statuses(destination):
    return [row["status"] for row in read_results(destination)]


def test_differences_are_reported_and_repaired(service, destination, run_cli):
    assert run_cli("verify", destination)[0] == 0
    paths = [get_stored_path(destination, generation_id) for generation_id in ("r0", "r1")]
    expected, spent = [path.read_bytes() for path in paths], service.books.spent_uc
    flip_byte(paths[0])
    paths[1].unlink()
    before = snapshot_files(destination)
    status, output = run_cli("verify", destination, "--json")
    differences = [(each["id"], each["kind"]) for each in json.loads(output)["differences"]]
    assert (status, differences) == (1, [("r0", "changed"), ("r1", "missing")])
    assert snapshot_files(destination) == before

    report = verify(destination, repair=True)
    assert (report.is_intact, report.file_count, len(report.repaired)) == (True, 3, 2)
    assert [path.read_bytes() for path in paths] == expected
    assert (list_statuses(destination), service.books.spent_uc) == (["stored"] * 3, spent)


def test_corrupt_file_with_expired_url_stays_lost_until_restored(service, destination, monkeypatch):
    path = get_stored_path(destination, "r0")
    original, spent = path.read_bytes(), service.books.spent_uc
    flip_byte(path)
    get_time = time.time
    monkeypatch.setattr(time, "time", lambda: get_time() + 2 * 86400)
    service.now = service.books._now = time.time
    assert [each.id for each in verify(destination, repair=True, timeout=5).differences] == ["r0"]
    run_rows(destination, make_products("007", "008", "009"), timeout=5)
    assert (list_statuses(destination)[0], service.books.spent_uc) == ("expired", spent)
    path.write_bytes(original)
    assert verify(destination, repair=True).is_intact
    assert list_statuses(destination) == ["stored"] * 3
