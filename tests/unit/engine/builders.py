"""Attempts in each phase, and the approval that they belong to."""

from msgspec.structs import replace

from evolink_flows.core.money import Currency
from evolink_flows.core.plan import Approval, Offer
from evolink_flows.core.price import Price
from evolink_flows.core.result import CheckOutcome, Failure, StoredFile
from evolink_flows.core.row import Row
from evolink_flows.ledger.attempts import Attempt, SubmissionItem

NOW = 1000.0
PRICE = 10
PRIMARY, FALLBACK = (Offer(model, "image", Price("estimated", PRICE)) for model in ("primary", "fallback"))
APPROVAL = Approval("plan", "run", 100, Currency.UC, False, False, "", "", NOW)
ITEM = SubmissionItem("row", Row("id", "primary", {}), "estimated", PRICE)
FILE = StoredFile("media/a.png", 1, "hash")

UNKNOWN = Attempt("key/0", 0, ITEM, "plan", "run", "evolink", "evolink", Currency.UC, NOW)
RUNNING = replace(UNKNOWN, phase="running", task_id="task", reserved=PRICE)
COMPLETED = replace(RUNNING, phase="completed", charged=PRICE, expected_file_count=1)
STORED = replace(COMPLETED, phase="stored", files=(FILE,))
REJECTED = replace(STORED, checks=(CheckOutcome("blank", "failed"),))
REFUNDED = replace(RUNNING, phase="failed", charged=0, error=Failure("service_error", ""), is_retryable=True)
