"""Measure evolink-flows and its baselines against the sandbox, SeaweedFS and a Prefect server on loopback."""
