"""Compare a table with the ledger, and price what is left. Planning spends and writes nothing."""
