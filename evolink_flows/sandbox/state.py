"""State that all the services share: settings, clock, random generator, books and task creation."""

import hashlib
import math
import random
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from .books import Books, Result, Send, Task, Upload
from .markers import parse_markers
from .messages import ApiError, Json, ProxyError, Request, Response, build_unavailable_error, format_timestamp
from .results import SampleFactory
from .samples import Sample, measure_dimensions, measure_duration
from .settings import Faults, Options


class SandboxState:
    def __init__(
        self,
        options: Options | None = None,
        faults: Faults | None = None,
        now: Callable[[], float] = time.time,
        base_url: str = "http://127.0.0.1:1",
        seed: int = 0,
    ) -> None:
        self.options = options or Options()
        self.faults = faults or Faults()
        self.now = now
        self.base_url = base_url
        self.lock = threading.RLock()
        self.books = Books(now, self.lock)
        self.results: dict[str, Result] = {}
        self._random = random.Random(seed)
        self._samples = SampleFactory(self.should_inject_fault)
        self._limited_until = -math.inf

    def generate_token(self, digits: int = 32) -> str:
        return f"{self._random.getrandbits(4 * digits):0{digits}x}"

    def generate_uuid(self) -> str:
        return str(uuid.UUID(self.generate_token(), version=4))

    def should_inject_fault(self, fault: str) -> bool:
        """Return whether `fault` occurs now, by its count or else its rate. This decrements the count."""
        if count := getattr(self.faults, fault):
            if count > 0:
                setattr(self.faults, fault, count - 1)
            return True
        rate: float = getattr(self.faults, f"{fault}_rate", 0.0)
        return rate > 0 and self._random.random() < rate

    def handle_paid_call(
        self, request: Request, key: str | None, execute_call: Callable[[], Response]
    ) -> Response:
        """Record and execute a paid call, injecting connection and proxy faults before or after billing."""
        self.books.sends.append(Send(self.now(), key, hashlib.sha256(request.body).hexdigest()))
        if self.should_inject_fault("hang_up_before_billing"):
            return Response(hang_up=True)
        response = execute_call()
        delay = max(response.delay, self.options.submit_latency_seconds)
        if response.status < 300 and self.should_inject_fault("proxy_error_after_billing"):
            response = ProxyError(self.faults.proxy_error_status).build_response()
        response.delay = delay
        response.hang_up = response.status < 300 and self.should_inject_fault("hang_up_after_billing")
        return response

    def check_rate_limit(self) -> None:
        faults, now = self.faults, self.now()
        if faults.rate_limit_seconds and len(self.books.tasks) >= faults.rate_limit_after:
            self._limited_until, faults.rate_limit_seconds = now + faults.rate_limit_seconds, 0.0
        if now < self._limited_until or self.should_inject_fault("rate_limited"):
            retry_after = 0 if faults.retry_after_missing else math.ceil(max(self._limited_until - now, 1))
            raise ApiError(429, "rate_limit_exceeded", "Too many requests.", retry_after=retry_after)

    def inject_poll_faults(self) -> None:
        """Raise the error, if any, that this read of tasks gets."""
        if self.should_inject_fault("poll_html_401"):
            raise ProxyError(401)
        if self.should_inject_fault("poll_error"):
            raise build_unavailable_error()

    def is_model_unavailable(self, model_id: str) -> bool:
        return model_id in (self.faults.unhealthy_model, self.faults.retired_model)

    def to_service_time(self, timestamp: float) -> float:
        """Convert a reading of `now` to the services' clock. The books are never offset."""
        return timestamp + self.faults.clock_offset_seconds

    def format_service_time(self, timestamp: float) -> str:
        return format_timestamp(self.to_service_time(timestamp))

    @property
    def is_out_of_balance(self) -> bool:
        task_limit = self.faults.out_of_balance_after
        return task_limit is not None and len(self.books.tasks) >= task_limit

    def get_result_url(self, result: Result) -> str:
        return self.faults.result_url or self.base_url + result.path

    def find_result(self, url: str) -> Result | None:
        """Return the result that `url` names, even if it has expired."""
        return self.results.get(urlsplit(url).path) if url.startswith(self.base_url + "/") else None

    def record_upload(self, upload_id: str, name: str, content_type: str, data: bytes) -> Upload:
        now, sha256 = self.now(), hashlib.sha256(data).hexdigest()
        expires_at = now + self.options.upload_lifetime_seconds
        upload = Upload(
            upload_id, name, content_type, len(data), sha256, measure_duration(data), now, expires_at
        )
        upload.data, upload.dimensions = data, measure_dimensions(data)
        self.books.uploads.append(upload)
        return upload

    def launch_task(
        self,
        *,
        task_id: str,
        vendor: str,
        model: str,
        kind: str,
        inputs: Json,
        key: str | None,
        credential: str,
        reserved: int,
        references: Sequence[Upload | Result],
        file_count: int = 1,
        has_covers: bool = False,
        is_upscale: bool = False,
        seconds: float = 2,
        variant: int = 0,
    ) -> Task:
        """Create a task. Its outcome and timing are decided here, so nothing runs in the background."""
        now, markers = self.now(), parse_markers(inputs)
        task = Task(
            id=task_id,
            vendor=vendor,
            model=model,
            kind=kind,
            input=inputs,
            key=key,
            credential=credential,
            created=now,
            finishes_at=now + self._choose_generation_seconds(kind, markers),
            reserved=reserved,
            final_charge=round(reserved * self.faults.final_charge_factor),
            injected_error_code=self._choose_error_code(vendor, model, markers, references),
            markers=frozenset(markers),
            results=[],
            references=list(references),
            now=self.now,
        )
        if file_count and "no-link" not in markers and task.error_code is None:
            sample = self._samples.create_sample(
                task, seconds, self.options, self.faults, is_upscale=is_upscale
            )
            for _ in range(max(file_count - self.faults.missing_files, 1)):
                self.add_result(task, sample, variant)
                if has_covers:
                    cover = Sample("image", sample.prompt, label=task.id, size=sample.size)
                    self.add_result(task, cover, variant).role = "cover"
        if vendor == "evolink" and task.error_code is None:
            self._schedule_billing(task)
        self.books.add_task(task)
        return task

    def _schedule_billing(self, task: Task) -> None:
        if self.should_inject_fault("late_charge"):
            task.charge_reported_at = task.finishes_at + self.faults.late_charge_seconds
        if self.should_inject_fault("late_refund"):
            task.refunded_at = (task.charge_reported_at or task.finishes_at) + self.faults.late_refund_seconds

    def add_result(self, task: Task, sample: Sample, variant: int = 0) -> Result:
        name, index = self.generate_token(22), variant + len(task.results)
        if sample.label:  # A placeholder has none, so that its bytes never vary.
            sample = replace(sample, variant=sample.variant + index, label=f"{sample.label}/{index}")
        path = f"/m/{name}" if task.vendor == "morphic" else f"/media/{name}.{sample.extension}"
        result = self.results[path] = Result(
            path, sample, task.finishes_at + self.options.link_lifetime_seconds
        )
        task.results.append(result)
        return result

    def _choose_generation_seconds(self, kind: str, markers: dict[str, str]) -> float:
        if "stuck" in markers:
            return math.inf
        if "slow" in markers:
            return float(markers["slow"] or 30)
        options = self.options
        video = [s for s in (options.video_min_seconds, options.video_max_seconds) if s is not None]
        if kind == "video" and video:
            return self._random.uniform(video[0], video[-1])
        return self._random.uniform(min(options.min_seconds, options.max_seconds), options.max_seconds)

    def _choose_error_code(
        self, vendor: str, model: str, markers: dict[str, str], files: Sequence[Upload | Result]
    ) -> str | None:
        if "moderate" in markers:
            return "content_policy_violation"
        if any(file.expires_at <= self.now() for file in files):
            return "image_processing_error"
        faults = self.faults
        if (
            model == faults.failing_model
            and len(self.books.list_tasks(vendor, model)) >= faults.failing_model_after
        ):
            return faults.failing_model_code
        return faults.task_failure_code if self.should_inject_fault("task_failure") else None
