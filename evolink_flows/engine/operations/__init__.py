"""Changes to a ledger that buy nothing."""
