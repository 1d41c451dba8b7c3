"""Select the Morphic project for a run's generations and uploads."""

from evolink_flows.core.errors import InputError
from evolink_flows.providers.coercion import coerce_dict, coerce_list, coerce_string
from evolink_flows.providers.morphic.client import MorphicClient, ToolError
from evolink_flows.providers.morphic.names import Names, format_rename_advice

MIN_PAGE_SIZE = 10
"""Paging is undocumented, so a list this long may omit an existing project."""


async def resolve_project(client: MorphicClient, names: Names, configured_id: str | None) -> dict[str, str]:
    """Return the tool input that selects the project. It is empty if the account has no project."""
    try:
        response = await client.call(names.projects_tool)
    except ToolError as error:
        if not error.is_invalid_request:
            raise
        if not configured_id:
            raise InputError(
                f"{error} Set MORPHIC_PROJECT_ID. {format_rename_advice('projects_tool')}"
            ) from error
        return {"project_id": configured_id}

    projects = {
        project_id: project.get(names.project_name, "")
        for project in map(coerce_dict, coerce_list(response.result.get(names.projects)))
        if (project_id := coerce_string(project.get(names.project_id)))
    }
    if configured_id and (
        configured_id.lower() in map(str.lower, projects) or not 0 < len(projects) < MIN_PAGE_SIZE
    ):
        return {"project_id": configured_id}
    if not configured_id and len(projects) <= 1:
        return {"project_id": next(iter(projects))} if projects else {}
    error_message = f"has no project {configured_id!r}" if configured_id else "has several projects"
    lines = [client.redact_text(f"{project_id}  {name}") for project_id, name in projects.items()]
    raise InputError(
        "\n  ".join([f"This Morphic account {error_message}. Set MORPHIC_PROJECT_ID to one of:", *lines])
    )
