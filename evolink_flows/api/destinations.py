"""Open a destination for an API function."""

import getpass
import os
from contextlib import AbstractAsyncContextManager
from typing import cast

from evolink_flows.core.retry import RetryPolicy
from evolink_flows.engine.destination import Destination, open_ledger
from evolink_flows.engine.interfaces import JobEnvironment, JobObserver
from evolink_flows.ledger.reader import LedgerReader
from evolink_flows.providers import Connection, ProviderName
from evolink_flows.providers.protocol import Provider
from evolink_flows.report.publishing import write_reports
from evolink_flows.storage import Store

type Location = str | os.PathLike[str]
"""`s3://bucket/prefix`, or a local path."""


async def open_reader(store: Store, observer: JobObserver) -> LedgerReader:
    """Raise `InputError` if `store` has no ledger."""
    return await open_ledger(LedgerReader, store, RetryPolicy(observer.log_message), must_exist=True)


def open_destination(
    store: Store, command: str, observer: JobObserver
) -> AbstractAsyncContextManager[Destination]:
    """Like `open_reader`, for writing. Other runs see `command` as the holder of the lease."""
    environment = JobEnvironment(write_reports, f"evolink-flows {command}", observer=observer)
    return Destination.open(store, environment, must_exist=True)


def open_provider(name: str) -> Provider:
    """`name` may come from the ledger. `Connection.open` validates it."""
    return Connection(cast(ProviderName, name)).open()


def get_login_name() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:  # A container's user often has no name.
        return "terminal"
