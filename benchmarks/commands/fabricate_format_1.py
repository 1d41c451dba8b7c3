"""fabricate_format_1.py MANIFEST DIRECTORY ROW_COUNT: as fabricate_destination.py, in the environment of d820bbe."""

import asyncio
import json
import sys
import time

from placeholder_files import PRICE_UC, ROWS_PER_SEGMENT, create_placeholders

from evolink_flows.core.money import Currency
from evolink_flows.core.plan import Approval
from evolink_flows.core.row import identity
from evolink_flows.ledger import events, files
from evolink_flows.ledger.journal import Checkpoint, Journal
from evolink_flows.storage import open_store

RUN = "fabricated"
COMMIT_TIMEOUT_SECONDS = 60


async def main(manifest: str, directory: str, row_count: str) -> None:
    now, journal = time.time(), await Journal.open(open_store(directory))
    approval = Approval(RUN, RUN, PRICE_UC * int(row_count), Currency.UC, False, False, RUN, "", now)
    journal.record(events.Approved(approval))
    for count, (row, key, file) in enumerate(create_placeholders(manifest, directory, int(row_count)), 1):
        item = events.Item(f"{identity('evolink', row)}-0", row, "estimated", PRICE_UC)
        attempt_id, request = f"{key}/0", json.dumps({"model": row.model, **row.input})
        journal.record(
            events.Intended(key, RUN, RUN, "evolink", "evolink", Currency.UC, RUN, now, request, [item], True)
        )
        journal.record(events.Accepted(attempt_id, f"task-{key}", now, PRICE_UC))
        journal.record(events.Completed(attempt_id, 1, PRICE_UC, seconds=0.1))
        journal.record(events.Stored(attempt_id, [file]))
        if count % ROWS_PER_SEGMENT == 0:
            await journal.commit(COMMIT_TIMEOUT_SECONDS)
    await journal.commit(COMMIT_TIMEOUT_SECONDS)
    # A real run of this size ends with a checkpoint, without which the rerun would replay the whole journal.
    journal.store.write(files.CHECKPOINT, files.encode(Checkpoint(journal.number, journal.state)))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
