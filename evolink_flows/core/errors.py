"""The exception classes, grouped by the action that the user must take."""


class EvolinkFlowsError(Exception):
    """Base class of this package's errors. The message names the cause and the fix."""


class InputError(EvolinkFlowsError):
    """A manifest, option or setting is invalid. Nothing was submitted."""


class LedgerError(InputError):
    """The destination's ledger failed validation, so no submission is allowed."""


class StorageError(EvolinkFlowsError):
    """A bucket or directory rejected a request or could not be reached."""

    def __init__(self, message: str, *, is_transient: bool = True) -> None:
        super().__init__(message)
        self.is_transient = is_transient
        """Whether a retry can succeed with no change by the user: False for a missing bucket or denied access."""


class ServiceError(EvolinkFlowsError):
    """An unbilled request to the provider failed."""

    def __init__(self, message: str, retry_after: float | None = None, *, is_transient: bool = True) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """The delay in seconds that the service requested. The caller waits; the provider does not."""
        self.is_transient = is_transient
        """True for a 5xx, a 429, a timeout, a lost response or a proxy's error page. False for a refused
        connection, a DNS failure, a wrong base URL or a request that the service rejected."""


class AuthenticationError(InputError):
    """No credential is configured, or the provider rejected it."""


class SignInError(AuthenticationError):
    """The OAuth sign-in to EvoLink's MCP server is missing, expired or revoked."""


class BusyError(EvolinkFlowsError):
    """Another run holds the destination's lease, so this run cannot continue."""


class CannotSubmitError(EvolinkFlowsError):
    """The rows of one submission cannot be sent. They stay pending, and other submissions continue."""


class ModelUnavailableError(CannotSubmitError):
    """The provider reports that the model is down. Nothing was sent."""


class PriceChangedError(EvolinkFlowsError):
    """The provider's current price exceeds the approved price."""


class UploadQuotaError(EvolinkFlowsError):
    """The provider's upload quota is full. Deleting uploads frees it."""
