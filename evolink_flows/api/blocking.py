"""Adapters from the engine's coroutines to the synchronous API."""

from evolink_flows.core.blocking import run_blocking

__all__ = ["run_blocking"]
