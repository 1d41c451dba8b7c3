"""The flows that prefect.yaml deploys. Flows of your own can go here too."""

from evolink_flows import bulk_generate, collect_results

__all__ = ["bulk_generate", "collect_results"]
