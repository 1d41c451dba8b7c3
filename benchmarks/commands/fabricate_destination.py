"""fabricate_destination.py MANIFEST DIRECTORY ROW_COUNT: record the first rows as stored, through the ledger's API."""

import asyncio
import json
import sys
import time

from placeholder_files import PRICE_UC, ROWS_PER_SEGMENT, create_placeholders

from evolink_flows.core.money import Currency
from evolink_flows.core.plan import Approval
from evolink_flows.core.result import CheckOutcome
from evolink_flows.core.row import compute_row_hash
from evolink_flows.engine.destination import Destination
from evolink_flows.engine.interfaces import JobEnvironment
from evolink_flows.ledger import events
from evolink_flows.ledger.attempts import SubmissionItem, build_attempt_id
from evolink_flows.report.publishing import write_reports
from evolink_flows.storage import open_store

RUN = "fabricated"
CHECKS = tuple(CheckOutcome(name, "passed") for name in ("decode", "blank", "duplicate"))


async def main(manifest: str, directory: str, row_count: str) -> None:
    now = time.time()
    async with Destination.open(open_store(directory), JobEnvironment(write_reports, RUN)) as destination:
        await destination.acquire_lease()
        approval = Approval(RUN, RUN, PRICE_UC * int(row_count), Currency.UC, False, False, RUN, "", now)
        await destination.commit(events.QuoteApproved(approval))
        for count, (row, key, file) in enumerate(create_placeholders(manifest, directory, int(row_count)), 1):
            item = SubmissionItem(f"{compute_row_hash('evolink', row)}-0", row, "estimated", PRICE_UC)
            attempt_id, request = build_attempt_id(key, 0), json.dumps({"model": row.model, **row.input})
            destination.ledger.append(
                events.SubmissionPrepared(
                    key, RUN, RUN, "evolink", "evolink", Currency.UC, RUN, now, request, [item], True
                ),
                events.TaskAccepted(attempt_id, f"task-{key}", now, PRICE_UC),
                events.TaskCompleted(attempt_id, 1, PRICE_UC, generation_seconds=0.1),
                events.FilesStored(attempt_id, [file], checks=CHECKS),
            )
            if count % ROWS_PER_SEGMENT == 0:
                await destination.commit()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
