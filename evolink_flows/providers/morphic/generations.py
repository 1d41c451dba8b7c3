"""Poll generations and read the account's history."""

import contextlib
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from evolink_flows.core.errors import InputError, ServiceError
from evolink_flows.core.result import Failure
from evolink_flows.providers.coercion import coerce_dict, coerce_list, coerce_string
from evolink_flows.providers.morphic.client import MorphicClient, ToolError, ToolResponse
from evolink_flows.providers.morphic.names import Names, format_rename_advice
from evolink_flows.providers.protocol import Accepted, AccountTask, TaskStatus

HISTORY_TOOL = "list_generations"
_NONEXISTENT_ID = "00000000-0000-7000-8000-000000000000"


class GenerationReader:
    """Its results have no `model`, because a row that uses the default model has no `mdl_…` id to compare."""

    def __init__(self, client: MorphicClient, names: Names) -> None:
        self._client = client
        self._names = names

    async def verify_polling(self) -> ToolResponse:
        """Raise `InputError` unless polling works. An existing generation verifies the field names too."""
        existing_ids = []
        with contextlib.suppress(ServiceError):
            existing_ids = list(await self._read_history())[:1]
        error_message: str | None = None
        for task_ids in [existing_ids] if existing_ids else [[_NONEXISTENT_ID], []]:
            try:
                response = await self._call_poll_tool(task_ids)
            except ToolError as error:
                if not error.is_invalid_request:
                    raise
                error_message = str(error)
                continue
            if not (error_message := self._describe_missing_field(response)):
                return response
        raise InputError(
            f"Results cannot be collected from Morphic, so nothing will be submitted. {error_message} "
            + format_rename_advice("poll_tool", "generations", "generation_id", "generation_status")
        )

    async def get_tasks(self, task_ids: Sequence[str]) -> dict[str, TaskStatus]:
        try:
            entries = self._index_entries(await self._call_poll_tool(task_ids))
        except ToolError as error:
            if not error.is_invalid_request:
                raise
        else:
            return {
                task_id: self._parse_task_status(entries[task_id])
                for task_id in task_ids
                if task_id in entries
            }
        # Morphic may reject a whole batch for its size or for one id, so bisect it.
        if len(task_ids) <= 1:
            return {}
        middle = len(task_ids) // 2
        return await self.get_tasks(task_ids[:middle]) | await self.get_tasks(task_ids[middle:])

    async def list_tasks(self, since: float) -> list[AccountTask]:
        """Include entries without a timestamp, because any of them may be the task in question."""
        tasks = [
            AccountTask(task_id, None, self._get_created_at(entry), self._get_status(entry))
            for task_id, entry in (await self._read_history()).items()
        ]
        return [task for task in tasks if task.created_at is None or task.created_at >= int(since)]

    async def find_accepted_tasks(self, key: str) -> list[Accepted]:
        """Return the generations whose metadata has the idempotency key `key`. A matching prompt is no proof."""
        return [
            Accepted(task_id, credits := self._get_credits(entry), credits)
            for task_id, entry in sorted((await self._read_history()).items())
            if coerce_dict(entry.get(self._names.generation_metadata)).get("key") == key
        ]

    async def _read_history(self) -> dict[str, dict[str, Any]]:
        """Return the first page by id, because the tool's paging inputs are undocumented.

        An unreadable history raises, because an empty one would suggest that a task never started.
        """
        response = await self._client.call(HISTORY_TOOL)
        if not isinstance(response.result.get(self._names.generations), list):
            raise ServiceError(
                f"The result of {HISTORY_TOOL} has no list named {self._names.generations}.",
                is_transient=False,
            )
        return self._index_entries(response)

    async def _call_poll_tool(self, task_ids: Sequence[str]) -> ToolResponse:
        names = self._names
        return await self._client.call(
            names.poll_tool, {names.poll_ids_input: task_ids, names.poll_wait_input: 0}
        )

    def _describe_missing_field(self, response: ToolResponse) -> str | None:
        names = self._names
        entries = response.result.get(names.generations)
        if not isinstance(entries, list):
            return f"The result of {names.poll_tool} has no list named {names.generations}."
        for field in (names.generation_id, names.generation_status):
            if any(field not in coerce_dict(entry) for entry in entries):
                return f"The generations that {names.poll_tool} returns have no {field}."
        return None

    def _index_entries(self, response: ToolResponse) -> dict[str, dict[str, Any]]:
        return {
            task_id: entry
            for entry in map(coerce_dict, coerce_list(response.result.get(self._names.generations)))
            if (
                task_id := coerce_string(entry.get(self._names.generation_id))
                or coerce_string(entry.get("id"))
            )
        }

    def _parse_task_status(self, entry: dict[str, Any]) -> TaskStatus:
        names, status = self._names, self._get_status(entry)
        if status in names.running_statuses:
            return TaskStatus("running")
        is_charge_final = _merge_billing(entry).get(names.generation_credits_final) is True
        charged = self._get_credits(entry) if is_charge_final else None
        if status in names.succeeded_statuses:
            assets = map(coerce_dict, coerce_list(entry.get(names.generation_assets)))
            urls = [url for asset in assets if (url := coerce_string(asset.get(names.asset_url)))]
            return TaskStatus("completed", list(dict.fromkeys(urls)), charged=charged)
        if status in names.failed_statuses:
            message = coerce_string(entry.get(names.generation_error)) or "Morphic gave no reason."
            error = Failure(f"generation_{status}", self._client.redact_text(message))
            return TaskStatus("failed", charged=charged, error=error)
        error = Failure("unknown_status", f"Morphic reports the unknown status {status!r}.")
        return TaskStatus("unrecognised", error=error)

    def _get_status(self, entry: dict[str, Any]) -> str:
        return self._client.redact_text(coerce_string(entry.get(self._names.generation_status)) or "")

    def _get_credits(self, entry: dict[str, Any]) -> int | None:
        return parse_credits(_merge_billing(entry).get(self._names.generation_credits))

    def _get_created_at(self, entry: dict[str, Any]) -> float | None:
        with contextlib.suppress(ValueError):
            created_at = datetime.fromisoformat(
                coerce_string(entry.get(self._names.generation_created)) or ""
            )
            return created_at.replace(tzinfo=created_at.tzinfo or UTC).timestamp()
        return None


def parse_credits(value: object) -> int | None:
    """Return `value` if it is a non-negative whole number."""
    if type(value) is float and value.is_integer():
        value = int(value)
    return value if type(value) is int and value >= 0 else None


def _merge_billing(entry: dict[str, Any]) -> dict[str, Any]:
    """Morphic records settlements on the generation, but does not say whether inside a `billing` object."""
    return entry | coerce_dict(entry.get("billing"))
