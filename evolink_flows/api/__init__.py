"""The Python function behind each command that reads or changes a destination. None imports Prefect."""

lazy from evolink_flows.api.collection import collect
lazy from evolink_flows.api.gallery import serve_review, view
lazy from evolink_flows.api.operations import redo, resolve, review
lazy from evolink_flows.api.planning import plan
lazy from evolink_flows.api.spending import costs
lazy from evolink_flows.api.summaries import status

__all__ = ["collect", "costs", "plan", "redo", "resolve", "review", "serve_review", "status", "view"]
