"""The Prefect events that automations can act on."""

from prefect.events import emit_event


def emit_destination_event(name: str, destination: str, payload: dict[str, object]) -> None:
    resource = {
        "prefect.resource.id": f"evolink-flows.destination.{destination}",
        "prefect.resource.name": destination,
    }
    emit_event(f"evolink-flows.{name}", resource, payload=payload)
