"""The results of EvoLink tasks other than media: ids, a draft's expiry, subtitles and timestamped lyrics."""

import json
from dataclasses import dataclass

from ..books import DAY_SECONDS, Task
from ..samples import Sample
from ..state import SandboxState
from .model import Model

_ID_OUTPUTS = {"suno-persona": "persona", "kling-custom-element": "element"}
# Assumption: the contract does not give a draft's lifetime.
_DRAFT_TTL_SECONDS = 7 * DAY_SECONDS
_SUBTITLE_CONTENT_TYPES = {"srt": "application/x-subrip", "jsonl": "application/jsonl"}


@dataclass(frozen=True, slots=True)
class _SubtitleSample(Sample):
    """One cue with the text of `prompt`. `kind` is the file's extension."""

    @property
    def extension(self) -> str:
        return self.kind

    @property
    def content_type(self) -> str:
        return _SUBTITLE_CONTENT_TYPES[self.kind]

    def build_chunks(self) -> list[bytes]:
        if self.kind == "srt":
            return [f"1\n00:00:00,000 --> 00:00:02,000\n{self.prompt}\n".encode(errors="replace")]
        return [json.dumps({"start": 0, "end": 2, "text": self.prompt}).encode() + b"\n"]


def add_outputs(state: SandboxState, task: Task, model: Model) -> None:
    prompt = str(task.input.get("prompt", ""))
    if id_name := _ID_OUTPUTS.get(model.id):
        task.outputs[f"{id_name}_id"] = f"{id_name}-{task.id[-12:]}"
    elif "draft" in model.fields and task.input.get("draft"):
        task.draft_expires_at = task.created + _DRAFT_TTL_SECONDS
    elif model.operation == "lyrics_alignment":
        task.outputs["words"] = [
            {"text": word, "start": index, "end": index + 1, "aligned": True}
            for index, word in enumerate(prompt.split())
        ]
    elif model.operation == "text_to_speech" and state.should_inject_fault("late_speech_url"):
        task.outputs["voice_id"] = task.input.get("voice", "default")
        task.urls_reported_at = task.finishes_at + state.faults.late_speech_url_seconds
    elif task.results and task.input.get("subtitles"):
        for extension in _SUBTITLE_CONTENT_TYPES:
            state.add_result(task, _SubtitleSample(extension, prompt)).role = "subtitles"
