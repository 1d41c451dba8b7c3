"""Plan, approve and execute a job. Start at `workflow.py`; docs/architecture.md has the overview."""
