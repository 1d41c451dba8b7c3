"""The sandbox's options and faults. Every field is also a command-line option."""

from dataclasses import dataclass


@dataclass(slots=True, kw_only=True)
class Options:
    """The behaviour of the services without faults."""

    balance_usd: float = 10_000.0
    """Total deposited in the EvoLink account."""
    key_limit_usd: float | None = None
    """Total spending limit of each EvoLink key."""
    daily_limit_usd: float | None = None
    """Spending limit of each EvoLink key per UTC day."""
    allowed_models: str = ""
    """Comma-separated models that keys may use; empty allows all."""
    morphic_credits: int = 10_000_000
    """Total credits deposited in the Morphic account."""
    min_seconds: float = 0.2
    """Minimum generation time."""
    max_seconds: float = 0.6
    """Maximum generation time."""
    video_min_seconds: float | None = None
    """Minimum generation time of a video, if different."""
    video_max_seconds: float | None = None
    """Maximum generation time of a video, if different."""
    submit_latency_seconds: float = 0.0
    """Delay before the response to a submission."""
    link_lifetime_seconds: float = 24 * 3600
    """Lifetime of a result URL after its task completes."""
    result_bytes: int = 0
    """Pad smaller results to this size; they stay valid files."""
    photo_format: str = ""
    """png or jpeg: return images with a photograph's detail and file size, 1024 pixels on the longer side."""
    file_quota: int = 100
    """Maximum number of files in EvoLink's file service."""
    upload_lifetime_seconds: float = 72 * 3600
    """Lifetime of an uploaded file."""
    account_pricing: bool = True
    """Offer the account's own pricing rules; otherwise that route responds 404."""
    token_lifetime_seconds: float = 600
    """Lifetime of an OAuth access token."""
    mcp_requests_per_minute: int = 120
    """MCP requests allowed per session; 0 for no limit."""
    mcp_pricing_reads_per_minute: int = 30
    """Calls allowed to each MCP pricing tool; 0 for no limit."""
    mcp_batch_deadline_seconds: float = 25
    """No item of an MCP batch starts later than this. Ten run concurrently, each taking the submit latency."""
    mcp_batch_records: bool = True
    """Otherwise simulate an older MCP server, with no new_batch, resume_batch or api_task."""


@dataclass(slots=True, kw_only=True)
class Faults:
    """Injected faults. Each applies to every service on which it can occur.

    A count means "the next N", is decremented by each injection, and means "always" if negative. A `_rate` is the
    seeded probability of the same fault at each opportunity.
    """

    hang_up_after_billing: int = 0
    """Execute this many paid calls, then close the connection without a response."""
    hang_up_after_billing_rate: float = 0.0
    """Probability of a disconnect after billing."""
    hang_up_before_billing: int = 0
    """Close the connection on this many paid calls without executing them."""
    hang_up_before_billing_rate: float = 0.0
    """Probability of a disconnect before billing."""
    proxy_error_after_billing: int = 0
    """Execute this many paid calls, then replace the response with a proxy's HTML error page."""
    proxy_error_after_billing_rate: float = 0.0
    """Probability of a proxy error after billing."""
    proxy_error_status: int = 403
    """The HTTP status of that page."""
    error_after_launch: int = 0
    """Launch and bill this many submissions, then respond 503."""
    error_after_launch_rate: float = 0.0
    """Probability of a 503 after a launch."""
    error_before_launch: int = 0
    """Respond 503 to this many submissions without launching them."""
    error_before_launch_rate: float = 0.0
    """Probability of a 503 with no launch."""
    no_available_channel: int = 0
    """Respond 503 no_available_channel to this many EvoLink submissions without launching them."""
    no_available_channel_rate: float = 0.0
    """Probability of no_available_channel."""
    errors_stick_to_key: bool = False
    """EvoLink repeats a 503 to every replay of its key. Otherwise a replay finds or launches the task."""
    outcome_unknown: int = 0
    """Launch and bill this many submissions, but report their outcome as unknown."""
    outcome_unknown_rate: float = 0.0
    """Probability of an unknown outcome."""
    outcome_unknown_seconds: float = 60
    """Period in which EvoLink's replays get that same response. Morphic's always do."""
    ignore_idempotency: int = 0
    """Launch and bill this many replays as if they were new."""
    ignore_idempotency_rate: float = 0.0
    """Probability that a replay is billed again."""

    price_factor: float = 1.0
    """Multiply the published prices, and the charges with them."""
    reservation_factor: float = 1.0
    """Reserve, and then charge, this many times the published price."""
    final_charge_factor: float = 1.0
    """EvoLink charges this many times what it reserved."""
    late_charge: int = 0
    """Report this many EvoLink tasks as completed with no charge at first."""
    late_charge_rate: float = 0.0
    """Probability of a late charge."""
    late_charge_seconds: float = 60
    """Delay between completion and the reported charge."""
    late_refund: int = 0
    """Refund this many completed EvoLink tasks. Only their billing object shows it."""
    late_refund_rate: float = 0.0
    """Probability of a refund after completion."""
    late_refund_seconds: float = 60
    """Delay between the reported charge and the refund."""
    price_list_error: int = 0
    """Respond 503 to this many reads of the pricing rules, public or account."""
    price_list_error_rate: float = 0.0
    """Probability of a 503 on a read of the pricing rules."""
    account_price_list_error: int = 0
    """Respond 503 to this many REST reads of the account's pricing rules. The public rules still work."""
    unreadable_rule: str = ""
    """A model whose pricing rule uses an unknown operator."""
    out_of_balance_after: int | None = None
    """Respond 402 once the total task count reaches this value. A top-up clears it."""
    wallet_cooldown: int = 0
    """Respond 429 wallet_cooldown to this many EvoLink submissions."""
    rate_limit_seconds: float = 0.0
    """Respond 429 with Retry-After to all submissions, for one period of this length."""
    rate_limit_after: int = 0
    """Start that period once the total task count reaches this value."""
    rate_limited: int = 0
    """Respond 429, with a Retry-After of one second, to this many submissions."""
    rate_limited_rate: float = 0.0
    """Probability of such a 429."""
    retry_after_missing: bool = False
    """Omit Retry-After from every 429."""
    clock_offset_seconds: float = 0.0
    """Add this to the Date header and to every timestamp in a response. May be negative."""

    task_failure: int = 0
    """Fail this many tasks with task_failure_code."""
    task_failure_rate: float = 0.0
    """Probability of such a failure."""
    task_failure_code: str = "service_error"
    """The error code of those tasks."""
    unhealthy_model: str = ""
    """An EvoLink model that the health route reports as unavailable. Its submissions get 503."""
    retired_model: str = ""
    """An EvoLink model that the catalogue reports as retired. Its submissions get 503."""
    failing_model: str = ""
    """A model whose tasks all fail."""
    failing_model_code: str = "invalid_parameters"
    """The error code they fail with."""
    failing_model_after: int = 0
    """Let this many tasks of that model succeed first."""
    late_speech_url: int = 0
    """Report this many speech tasks as completed with a voice id and no URL at first."""
    late_speech_url_seconds: float = 60
    """Delay between completion and the URL."""
    missing_files: int = 0
    """Every task with several files returns this many fewer, and at least one."""
    poll_error: int = 0
    """Respond 503 to this many reads of tasks."""
    poll_error_rate: float = 0.0
    """Probability of a 503 on a read of tasks."""
    poll_html_401: int = 0
    """Respond to this many reads of tasks with a proxy's HTML 401 page."""
    poll_html_401_rate: float = 0.0
    """Probability of an HTML 401 on a read of tasks."""
    batch_polling_missing: bool = False
    """EvoLink's route for reading several tasks responds 404."""
    file_deletion_missing: bool = False
    """EvoLink's route for deleting an upload responds 404."""

    result_file: str = ""
    """Serve the content of this file as every result."""
    result_blank: int = 0
    """Give this many tasks a flat image or video, or silent audio."""
    result_blank_rate: float = 0.0
    """Probability of a blank result."""
    result_wrong_ratio: int = 0
    """Give this many image or video tasks another aspect ratio than requested."""
    result_wrong_ratio_rate: float = 0.0
    """Probability of a wrong aspect ratio."""
    result_wrong_duration: int = 0
    """Give this many video or audio tasks another duration than requested."""
    result_wrong_duration_rate: float = 0.0
    """Probability of a wrong duration."""
    result_undecodable: int = 0
    """Give this many tasks a structurally complete file whose content does not decode."""
    result_undecodable_rate: float = 0.0
    """Probability of an undecodable result."""
    result_placeholder: int = 0
    """Give this many tasks the same bytes, whatever their input."""
    result_placeholder_rate: float = 0.0
    """Probability of a placeholder result."""
    model_ignoring_size: str = ""
    """A model whose images or videos are always square."""

    media_forbidden: int = 0
    """Respond 403 to this many downloads."""
    media_forbidden_rate: float = 0.0
    """Probability of a 403 on a download."""
    media_cut_short: int = 0
    """Close the connection after half of the file, for this many downloads."""
    media_cut_short_rate: float = 0.0
    """Probability of a disconnect during a download."""
    media_truncated: int = 0
    """Serve the first half of the file, with a matching Content-Length, for this many downloads."""
    media_truncated_rate: float = 0.0
    """Probability of a truncated file."""
    media_trickle: int = 0
    """Send this many downloads one byte at a time."""
    media_trickle_seconds: float = 5
    """Delay between those bytes."""
    media_stalled: int = 0
    """Send half of this many downloads, then nothing more."""
    media_html: int = 0
    """Respond to this many downloads with an HTML page, as 200 image/png."""
    media_html_rate: float = 0.0
    """Probability of such a page."""
    media_json: int = 0
    """Respond to this many downloads with a JSON error, as 200 image/png."""
    media_empty: int = 0
    """Respond to this many downloads with an empty body, as 200 image/png."""
    media_unknown_bytes: int = 0
    """Respond to this many downloads with bytes of no known format, as 200 image/png."""
    result_url: str = ""
    """Return this as every result's URL."""
    redirect_url: str = ""
    """Redirect every download here."""

    mcp_batch_cut_after: int | None = None
    """The next MCP batch reaches its deadline after this many items."""
    mcp_batch_unknown_items: int = 0
    """Launch and bill this many items of MCP batches, but report their outcome as unknown."""
    mcp_restart: int = 0
    """Restart the MCP server before this many paid calls. It loses its batch records."""
    mcp_restart_rate: float = 0.0
    """Probability of such a restart."""
    morphic_partial_launch: int = 0
    """Start one variation too few in this many Morphic calls that ask for several."""
    morphic_in_progress: int = 0
    """Respond 409 idempotency_in_progress to this many Morphic replays."""
    morphic_metadata_missing: bool = False
    """Morphic's history omits each generation's metadata and prompt."""
    morphic_polling_missing: bool = False
    """Morphic has no wait_for_generations tool."""
