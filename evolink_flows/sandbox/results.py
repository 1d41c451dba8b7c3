"""Specify the files of a task: matching its request, or with an injected defect."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from .books import Task
from .dimensions import fit_ratio, resolve_dimensions
from .markers import DEFECT_KINDS, parse_markers
from .samples import DEFAULT_DIMENSIONS, Sample, measure_dimensions, measure_duration
from .samples.photo import PHOTO_EDGE, PHOTO_FORMATS
from .settings import Faults, Options

_DEFECT_FAULTS = {defect: f"result_{defect.replace('-', '_')}" for defect in DEFECT_KINDS}
_VARIANTS_PER_TASK = 100
"""Above any task's file count, so that candidates with one prompt look different."""


class SampleFactory:
    def __init__(self, should_inject_fault: Callable[[str], bool]) -> None:
        self._should_inject_fault = should_inject_fault
        self._task_counts: Counter[str] = Counter()
        """Tasks so far for each prompt."""

    def create_sample(
        self, task: Task, seconds: float, options: Options, faults: Faults, *, is_upscale: bool
    ) -> Sample:
        """Return the specification that all of `task`'s files share, and set `task.defect`."""
        kind, prompt = task.kind, str(task.input.get("prompt", ""))
        if faults.result_file:
            content = Path(faults.result_file).read_bytes()
            seconds = measure_duration(content) or seconds
            return Sample(
                kind, prompt, seconds=seconds, dimensions=measure_dimensions(content), content=content
            )
        self._task_counts[prompt] += 1
        task.defect = self._choose_defect(task, self._task_counts[prompt])
        if task.defect == "placeholder":
            return Sample(kind, "placeholder", size=options.result_bytes)
        if task.defect == "wrong-duration":
            seconds = 1 if seconds >= 3 else seconds + 3
        sample = Sample(
            kind,
            prompt,
            variant=(self._task_counts[prompt] - 1) * _VARIANTS_PER_TASK,
            label=task.id,
            seconds=seconds,
            size=options.result_bytes,
            is_blank=task.defect == "blank",
            is_undecodable=task.defect == "undecodable",
        )
        if kind == "audio":
            return sample
        is_photo = kind == "image" and options.photo_format in PHOTO_FORMATS and task.defect is None
        default = (PHOTO_EDGE, PHOTO_EDGE) if is_photo else DEFAULT_DIMENSIONS[kind]
        requested = resolve_dimensions(kind, task.input, task.references, max(default), is_upscale=is_upscale)
        width, height = requested or default
        if task.model == faults.model_ignoring_size:
            if requested and width != height:
                task.defect = task.defect or "wrong-ratio"
            width = height = max(default)
        elif task.defect == "wrong-ratio":
            is_nearly_square = 0.8 < width / height < 1.25
            width, height = fit_ratio(
                kind, Fraction(16, 9) if is_nearly_square else Fraction(1), max(default)
            )
        return replace(
            sample, dimensions=(width, height), photo_format=options.photo_format if is_photo else ""
        )

    def _choose_defect(self, task: Task, task_count: int) -> str | None:
        defects = [defect for defect, kinds in DEFECT_KINDS.items() if task.kind in kinds]
        if task.markers:
            markers = parse_markers(task.input)
            for defect in defects:
                if defect in markers and task_count <= float(markers[defect] or "inf"):
                    return defect
        return next((defect for defect in defects if self._should_inject_fault(_DEFECT_FAULTS[defect])), None)
