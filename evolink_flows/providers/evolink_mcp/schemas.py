"""The tools' arguments and results.

Results are the server's own dictionaries, so keys that a later release adds are kept. Any key may be
absent: a missing cost is not zero.
"""

from typing import Any, Literal, Required, TypedDict

from evolink_flows.core.row import Kind

Json = dict[str, Any]
KindOrAll = Kind | Literal["all"]
TaskStatus = Literal["pending", "processing", "completed", "failed", "cancelled"]
SubmissionState = Literal["accepted", "partial", "not_submitted", "rejected", "outcome_unknown"]
EstimateStatus = Literal["estimated", "token_billed", "partial", "needs_input", "no_price"]


class Amounts(TypedDict):
    """Decimal strings. Sum amounts in `uc`."""

    uc: str
    credits: str
    cny: str
    usd: str


class UsageArguments(TypedDict, total=False):
    media_seconds: float | None
    pricing_parameters: dict[str, str | float | bool | list[float]]


class EstimateArguments(UsageArguments, total=False):
    input: Json
    inputs: list[Json]
    """1 to 50 items, in place of `input`."""


class GenerateArguments(EstimateArguments, total=False):
    client_request_id: Required[str]
    """Required here, since only the same id can recover a lost response without paying again."""
    prompt: str
    pricing_quote: Json
    max_cost_usd: float
    wait_seconds: int
    skip_estimate: bool
    new_batch: bool
    resume_batch: bool
    """If neither flag is given, the client sets them as the server requires."""


class TaskFilters(TypedDict, total=False):
    model: str
    type: Kind
    since: str
    """ISO 8601, Unix seconds, or an age such as `2h`."""
    until: str


class RuleFilters(TypedDict, total=False):
    model: str
    product_id: str
    operation: str
    modality: Kind | Literal["text"]
    lifecycle: Literal["active", "preview", "deprecated"]
    view: Literal["summary", "full"]


class ModelSearchItem(TypedDict, total=False):
    id: str
    aliases: list[str]
    type: Kind
    title: str
    from_usd: float
    from_unit: str
    parameters_documented: bool
    reference_inputs: list[Json]
    docs: str


class ModelSearch(TypedDict, total=False):
    models: list[ModelSearchItem]
    total_matches: int
    next_page: int | None
    pricing_warning: str


class Recommendation(TypedDict, total=False):
    model: str
    type: Kind
    title: str
    reference_inputs: list[Json]
    reasons: list[str]
    selection: Any
    starting_price: Any
    docs: str


class Recommendations(TypedDict, total=False):
    models: list[Recommendation]
    total_matches: int
    selection_basis: str
    next_step: str


class Excerpt(TypedDict, total=False):
    parameter: str
    text: str


class Document(TypedDict, total=False):
    model: str
    title: str
    url: str
    excerpts: list[Excerpt]


class DocsSearch(TypedDict, total=False):
    documents: list[Document]
    total_matches: int


class ModelDetails(TypedDict, total=False):
    model: str
    type: Kind
    tool: str
    prices: list[Json]
    docs: str
    required: list[str]
    parameters: dict[str, Json]
    example_input: Json
    input_schema: Json
    response_schema: Json
    reference_inputs: list[Json]


class PricingRules(TypedDict, total=False):
    meta: Json
    model: Json
    models: list[Json]
    warnings: list[str]


class EstimateItem(TypedDict, total=False):
    index: int
    status: EstimateStatus
    total_known: bool
    amounts: Amounts
    missing_usage: list[str]
    defaults_applied: list[Json]


class Estimate(TypedDict, total=False):
    model: str
    type: Kind
    estimate: Json
    """`status`, and the basis and notes behind it."""
    amounts: Amounts
    total_known: bool
    items: list[EstimateItem]
    components: list[Json]
    missing_usage: list[str]
    pricing_quote: Json
    """Pass it to the generate tool unmodified, with identical inputs."""
    pricing_scope: str
    expires_at: str
    input_valid: bool | None
    warnings: list[Any]
    balance_credits: float
    enough_balance: bool


class ResultUrl(TypedDict):
    url: str
    kind: str


class Task(TypedDict, total=False):
    task_id: str
    status: TaskStatus
    """Absent when `status_check` is `unverified`."""
    status_check: str
    model: str
    type: Kind
    progress: int
    created_at: str
    results: list[ResultUrl]
    outputs: list[Json]
    reserved_credits: float
    charged_credits: float
    billing: Json
    error: Json
    """Only from `get_task`. `list_tasks` gives `error_code`."""
    error_code: str
    draft_expires_at: str
    api_task: Json
    """The task as the REST API returns it. Not from `list_tasks`."""


class SubmittedItem(Task, total=False):
    index: int
    client_request_id: str
    submission_state: SubmissionState
    replayed: bool
    charged: Literal["no", "unknown"]
    finishable: bool
    reason: str


class Submitted(SubmittedItem, total=False):
    """One task for `input`. For `inputs`, see each of `items`: a batch succeeds if any was accepted."""

    items: list[SubmittedItem]
    task_ids: list[str]
    batch: Json
    pause: Json
    """Why items were not sent: `reason` and `message`."""
    resume_allowed: bool
    amounts: Amounts
    warnings: list[str]


class TaskList(TypedDict, total=False):
    tasks: list[Task]
    missing: list[str]
    issues: list[Json]
    total: int
    next_page: int | None


class Usage(TypedDict, total=False):
    totals: Json
    by_status: dict[str, int]
    by_model: list[Json]
    interval: Json
    coverage: Json


class Balance(TypedDict, total=False):
    account_balance_credits: float
    account_balance_usd: float
    spent_credits: float
    spent_usd: float
    has_limit: bool
    limit_remaining_credits: float
    daily_left_credits: float
    top_up_url: str
    sandbox: bool


class UploadedFile(TypedDict, total=False):
    file_url: str
    download_url: str
    file_id: str
    file_name: str
    size_bytes: int
    mime_type: str
    expires_at: str


class PreparedUpload(TypedDict, total=False):
    upload_id: str
    upload_url: str
    """Secret and single-use. PUT the bytes there, without `Authorization`."""
    max_bytes: int
    expires_at: str


class UploadState(TypedDict, total=False):
    upload_id: str
    state: Literal["waiting", "uploading", "done", "failed", "expired", "outcome_unknown"]
    file_url: str
