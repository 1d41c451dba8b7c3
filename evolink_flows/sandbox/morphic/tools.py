"""Morphic's tools. Only `generate_image` is documented; the shapes of the others are assumptions."""

from collections.abc import Callable

from ..books import UNKNOWN_STATUS, Task
from ..markers import parse_markers
from ..messages import ApiError, Json
from ..state import SandboxState
from .assets import PROJECT_ID, Assets, build_tool_refused_error

PAID_TOOLS = {"generate_image": "image", "edit_image": "image", "generate_video": "video"}
_CREDITS = {"image": 8, "video": 40}
_DEFAULT_MODELS = {"image": "mdl_sandboximage", "video": "mdl_sandboxvideo"}
_RATIOS = ("1:1", "4:3", "3:4", "16:9", "9:16")
_STATUSES = {"pending": "queued", "processing": "in_progress", "completed": "succeeded", "failed": "failed"}
_PROJECT_NAME = "Sandbox"


class MorphicTools:
    def __init__(self, state: SandboxState) -> None:
        self.assets = Assets(state)
        self._state = state

    def run_free_tool(self, tool: str, inputs: Json) -> Json:
        tools: dict[str, Callable[[Json], Json]] = {
            "list_projects": self._list_projects,
            "list_generations": self._list_generations,
            "get_credit_balance": lambda _: {"credits": self._balance},
            "prepare_media_upload": self.assets.prepare_upload,
            "import_media_from_url": self.assets.import_asset,
        }
        if not self._state.faults.morphic_polling_missing:
            tools["wait_for_generations"] = self._poll_generations
        if tool not in tools:
            raise ApiError(404, "tool_not_found", f"There is no tool named {tool}.")
        return tools[tool](inputs)

    def launch_generations(
        self, tool: str, inputs: Json, key: str | None, credential: str, metadata: Json | None
    ) -> Json:
        state, kind = self._state, PAID_TOOLS[tool]
        _validate_inputs(inputs)
        requested_count, seconds = (
            _parse_integer(inputs, "variations", 1, 8),
            _parse_integer(inputs, "duration_seconds", 5, 60),
        )
        references = self.assets.resolve_references(inputs)
        if tool == "edit_image" and not references:
            raise build_tool_refused_error("image_asset_ids needs at least one asset.")
        price = round(_CREDITS[kind] * state.faults.price_factor * state.faults.reservation_factor)
        count = requested_count - (
            requested_count > 1 and state.should_inject_fault("morphic_partial_launch")
        )
        count = min(count, self._balance // max(price, 1))
        if state.is_out_of_balance or count < 1:
            raise ApiError(402, "insufficient_credits", "The organization has too few credits.")
        # Assumption: the input that chooses a model is named like the result field, and takes any id.
        model = str(inputs.get("model_id", _DEFAULT_MODELS[kind]))
        ids = [state.generate_uuid() for _ in range(count)]
        for variant, generation_id in enumerate(ids):
            task = state.launch_task(
                task_id=generation_id,
                vendor="morphic",
                model=model,
                kind=kind,
                inputs=inputs,
                key=key,
                credential=credential,
                reserved=price,
                references=references,
                seconds=seconds,
                variant=variant,
            )
            task.metadata = metadata
        result = {
            "generation_id": ids[0],
            "generation_ids": ids,
            "status": "queued",
            "project_id": inputs.get("project_id", PROJECT_ID),
            "project_name": _PROJECT_NAME,
            "file_id": state.generate_uuid(),
            "model_id": model,
            "estimated_credits": price * count,
            "credits_settle_on_output_duration": False,
        }
        if count < requested_count:
            result["partial_failure"] = {"message": f"Only {count} of {requested_count} variations started."}
        return result

    @property
    def _balance(self) -> int:
        return self._state.options.morphic_credits - self._state.books.spent_credits

    def _list_projects(self, _inputs: Json) -> Json:
        return {
            "projects": [
                {
                    "id": PROJECT_ID,
                    "name": _PROJECT_NAME,
                    "updated_at": self._state.format_service_time(self._state.now()),
                }
            ]
        }

    def _list_generations(self, inputs: Json) -> Json:
        limit = _parse_integer(inputs, "limit", 50, 1000)
        newest_tasks = self._state.books.list_tasks("morphic")[: -limit - 1 : -1]
        return {"generations": [self._build_history_row(task) for task in newest_tasks]}

    def _build_history_row(self, task: Task) -> Json:
        row = self._build_generation_view(task) | {
            "model_id": task.model,
            "project_id": task.input.get("project_id", PROJECT_ID),
            "created_at": self._state.format_service_time(task.created),
            "credits_charged": task.charged,
        }
        if not self._state.faults.morphic_metadata_missing:
            row |= {"prompt": task.input["prompt"], "metadata": task.metadata}
        return row

    def _poll_generations(self, inputs: Json) -> Json:
        """Respond immediately, ignoring `wait_seconds`, and omit unknown ids."""
        ids = inputs.get("generation_ids")
        if not isinstance(ids, list):
            raise build_tool_refused_error("generation_ids must be a list.")
        self._state.inject_poll_faults()
        found = (
            self._state.books.find_task("morphic", str(generation_id)) for generation_id in reversed(ids)
        )
        views = [self._build_generation_view(task) for task in found if task]
        finished = all(view["status"] in ("succeeded", "failed") for view in views)
        return {"all_finished": finished, "generations": views}

    def _build_generation_view(self, task: Task) -> Json:
        status = UNKNOWN_STATUS if "odd-status" in task.markers else _STATUSES[task.status]
        return {
            "generation_id": task.id,
            "status": status,
            "error_message": task.error_message if status == "failed" else None,
            "assets": [
                {"url": self._state.get_result_url(result)}
                for result in task.results
                if status == "succeeded"
            ],
        }


def _validate_inputs(inputs: Json) -> None:
    if not isinstance(inputs.get("prompt"), str) or "reject" in parse_markers(inputs):
        raise build_tool_refused_error("The prompt is missing or was rejected.")
    if (ratio := inputs.get("aspect_ratio", "1:1")) not in _RATIOS:
        raise build_tool_refused_error(
            f"aspect_ratio {ratio} is unavailable on this model; use {', '.join(_RATIOS)}."
        )


def _parse_integer(inputs: Json, name: str, default: int, maximum: int) -> int:
    value = inputs.get(name, default)
    if type(value) is not int or not 1 <= value <= maximum:
        raise build_tool_refused_error(
            f"{name} {value!r} is unavailable; use an integer from 1 to {maximum}."
        )
    return value
