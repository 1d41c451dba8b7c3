"""Run the engine inside a Prefect flow run."""
