"""write_reports.py DESTINATION: write the result files and the gallery again from the ledger."""

import asyncio
import sys
import time

from evolink_flows.engine.queries.results import iter_results
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.report.publishing import write_reports
from evolink_flows.storage import open_store


async def main(destination: str) -> None:
    ledger = await LedgerReader.open(open_store(destination))
    await ledger.load_index()
    write_reports(ledger.store, iter_results(ledger, await ledger.load_current_plan(), time.time))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
