"""Read a whole journal, and rebuild its caches."""

from evolink_flows.engine.media_audit import validate_no_generated_media
from evolink_flows.ledger import codec
from evolink_flows.ledger.ledger import Ledger
from evolink_flows.storage import Store


async def verify_ledger(store: Store) -> int:
    """Return the number of journal segments. Raise `LedgerError` if one is missing or damaged."""
    ledger = await Ledger.open(store, use_snapshot=False)
    if ledger.segment_number == 0:
        await validate_no_generated_media(ledger)
    # A destination that only an earlier release has written to gets no snapshot, so it is left as it is.
    elif ledger.state.format == codec.FORMAT:
        await ledger.save_snapshot()
    return ledger.segment_number
