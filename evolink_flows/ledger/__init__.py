"""All durable state: a journal of events at the destination, and caches of it. See docs/ledger.md."""
