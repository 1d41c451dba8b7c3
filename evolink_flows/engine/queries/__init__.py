"""Streaming read models of a ledger."""
