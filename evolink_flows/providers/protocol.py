"""The interface between the engine and a generation service. The engine never checks which provider it has."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from evolink_flows.core.money import Currency
from evolink_flows.core.price import Price
from evolink_flows.core.result import Failure
from evolink_flows.core.row import Kind, Reference, Row
from evolink_flows.core.validation import ValidationIssue


class ProviderCapabilities(Struct, frozen=True):
    """A provider's fixed limits and rules."""

    name: str
    """The value of the `provider` option."""
    vendor: str
    """The billing company. It is part of every row's identity, and equal for all APIs of one vendor."""
    currency: Currency
    max_rows_per_request: int
    max_ids_per_poll: int
    min_poll_interval_seconds: float
    """The shortest interval between two poll cycles that the service's rate limit allows."""
    max_concurrent_requests: int
    """Applies to paid requests."""
    idempotency_ttl_seconds: float
    """The time after the first request during which a replay of its key is safe."""
    result_url_ttl_seconds: float
    """The guaranteed lifetime of a result URL, counted from submission."""
    accepts_urls: bool
    """Whether a reference may be a URL. If not, every reference is uploaded."""
    has_upload_quota: bool
    """Whether the service limits the number of stored uploads."""
    can_delete_uploads: bool
    """Whether `delete_upload` frees that quota."""
    validates_inputs: bool = False
    """Whether `estimate_prices` compares names and values with the service's current schema."""


class Account(Struct, frozen=True):
    credential: str
    """A fingerprint of the scope of idempotency keys. It is not secret, and a token refresh does not change it."""
    sandbox: bool
    balance: int | None = None
    key_remaining: int | None = None
    daily_remaining: int | None = None
    allowed_models: frozenset[str] | None = None
    """Canonical ids. None if the service does not report them."""
    clock_offset_seconds: float | None = None
    """The service's clock minus the local clock, from the `Date` header. None without that header."""


class Model(Struct, frozen=True):
    id: str
    kind: Kind


class ModelListing(Struct, frozen=True):
    """One line of the `models` command."""

    id: str
    kind: Kind
    aliases: tuple[str, ...] = ()
    starting_price: int | None = None
    """None if no price can be computed without a row's input."""
    options: str = ""
    """The inputs that change the price, as display text."""


class Pricing(Struct):
    prices: list[Price | ValidationIssue]
    """One per row, in order. An issue needs only `message` and `column`."""
    source: str
    """The origin of the prices, as shown in the quote: "EvoLink's published rules of 2027-01-04"."""


class GenerationRequest(Struct):
    """One task to submit. A row that starts several tasks has one adjacent request for each."""

    row: Row
    kind: Kind
    price: Price
    """The approved price of this one task."""
    input: dict[str, Any]
    """The row's input, with the defaults that its price assumed, and upload handles instead of files."""


class Accepted(Struct, frozen=True):
    task_id: str
    reserved: int | None = None
    charged: int | None = None
    """The provisional charge, if the service bills at submission."""


class Rejected(Struct, frozen=True):
    """This request started no task. An earlier request with the same key may have."""

    error: Failure
    scope: Literal["row", "model", "account", "price", "launch"]
    """`row`: the input is invalid, and the row fails. `model`: every row of this model would be rejected.
    `account`: the balance, key limit or credential rejects every row. `price`: a new approval is required.
    `launch`: the service's record of the key shows that no request started this task, so a new key is safe."""


class RetryableRejection(Struct, frozen=True):
    """This request started no task, and should be sent again unchanged."""

    error: Failure
    retry_after: float | None = None
    """The delay in seconds for a rate limit, which applies to all submissions. Otherwise None."""


class Unknown(Struct, frozen=True):
    """This request may have started a task."""

    error: Failure
    replayable: bool = True
    """False if no replay of the key can resolve the outcome."""
    retry_after: float | None = None


Outcome = Accepted | Rejected | RetryableRejection | Unknown


class TaskStatus(Struct, frozen=True):
    state: Literal["running", "completed", "failed", "unrecognised"]
    urls: Sequence[str] = ()
    """The distinct result URLs, in a stable order. They are secret: never log or journal them."""
    outputs: Sequence[dict[str, Any]] = ()
    """Identifiers such as a voice or persona id, without any URL."""
    charged: int | None = None
    """The final charge, net of refunds. None if it is not reported yet or a refund is pending."""
    error: Failure | None = None
    """The cause of a failure, or the unrecognised status."""
    is_retryable: bool = False
    model: str | None = None
    is_final_without_files: bool = False
    """True if the model's result is an id, and `outputs` contains it. Other tasks must have a URL."""


class AccountTask(Struct, frozen=True):
    """An entry of the account's history, which has neither the idempotency key nor the input."""

    task_id: str
    model: str | None
    created_at: float | None
    status: str
    charged: int | None = None


class Upload(Struct, frozen=True):
    handle: str
    """The URL or asset id that replaces the file in an input."""
    file_id: str | None = None
    """The argument for `delete_upload`. None if the upload cannot be deleted."""
    expires_at: float | None = None


class SendDeadline(Protocol):
    def has_passed(self) -> bool:
        """Return True if a paid request must no longer be sent."""


class Provider(Protocol):
    """Only `send_request` is billed. The other methods raise `ServiceError` or `AuthenticationError`, and never
    wait for a long `Retry-After`. Model and price lookups need no credential if the service allows that."""

    @property
    def capabilities(self) -> ProviderCapabilities: ...

    @property
    def service_url(self) -> str:
        """The base URL. Result URLs may be on loopback only if this one is."""

    @property
    def has_credentials(self) -> bool:
        """True if a credential is configured. Makes no request."""

    async def get_account(self) -> Account:
        """Verify the credential and the other preconditions of a paid request."""

    async def resolve_models(self, names: Collection[str]) -> Mapping[str, Model | ValidationIssue]:
        """Resolve ids and aliases. The empty name selects the default model, if there is one."""

    async def search_models(self, query: str) -> Sequence[ModelListing]:
        """Return the models that match every word of `query`."""

    async def estimate_prices(self, rows: Sequence[Row], progress: Callable[[int], None]) -> Pricing:
        """Validate and price rows with canonical models, passing `progress` the number priced so far.

        Pricing rules are cached between calls, so a plan may be priced in many small chunks.
        """

    def invalidate_prices(self) -> None:
        """Discard cached rules and estimates, so that the next `estimate_prices` uses current prices."""

    def count_tasks(self, row: Row) -> int:
        """Return the number of separately billed tasks that `row` starts."""

    def can_batch_rows(self, first: Row, other: Row) -> bool:
        """Return True if two different rows can share a submission."""

    async def prepare_request(
        self, key: str, requests: Sequence[GenerationRequest], *, is_limit_explicit: bool
    ) -> str:
        """Serialize one submission. It is journalled and replayed unchanged, so it contains no credential.

        Raises `CannotSubmitError` or `PriceChangedError` rather than exceed the approved prices.
        """

    async def send_request(
        self, key: str, request: str, task_count: int, deadline: SendDeadline
    ) -> Sequence[Outcome]:
        """Send the paid request, and return `task_count` outcomes that describe this call only.

        Never raises, and never repeats a request that may have run.

        `deadline` is checked immediately before each paid request. If it has passed, nothing is sent and the
        outcome is a `RetryableRejection` with the code `deadline_passed`.
        """

    async def get_tasks(self, task_ids: Sequence[str]) -> Mapping[str, TaskStatus]:
        """Read up to `max_ids_per_poll` tasks. Ids that the service omits are absent from the result."""

    async def list_tasks(self, since: float) -> Sequence[AccountTask]:
        """Return the account's tasks created at or after `since`, by the service's clock.

        Raises `ServiceError` if the history cannot be read, so an empty result never hides an error.
        """

    async def upload_file(self, file: Reference, content: bytes) -> Upload:
        """Raises `UploadQuotaError` if the quota is full, and `CannotSubmitError` if the file is rejected."""

    async def delete_upload(self, file_id: str) -> None:
        """Delete an upload. A missing upload is not an error."""

    async def aclose(self) -> None: ...
