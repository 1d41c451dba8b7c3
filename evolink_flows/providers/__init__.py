"""The generation services, behind one protocol."""

import functools
import importlib
import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

from evolink_flows.core.clock import Clock
from evolink_flows.core.errors import InputError
from evolink_flows.core.vendor import Vendor
from evolink_flows.providers.protocol import Provider

if TYPE_CHECKING:
    import httpx

ProviderName = Literal["evolink", "evolink-mcp", "morphic"]
PROVIDER_NAMES: tuple[ProviderName, ...] = get_args(ProviderName)

_PACKAGES = {"evolink": "evolink.rest", "evolink-mcp": "evolink_mcp", "morphic": "morphic"}
_VENDOR_MODULES = {"evolink": "evolink.inputs", "morphic": "morphic.vendor"}


@functools.cache
def get_vendor(name: str) -> Vendor:
    """`name` is a `ProviderCapabilities.vendor`. It needs no connection, so a stored plan can name it."""
    vendor: Vendor = importlib.import_module(f"{__name__}.{_VENDOR_MODULES[name]}").VENDOR
    return replace(
        vendor, list_other_vendors=lambda: [get_vendor(other) for other in _VENDOR_MODULES if other != name]
    )


@dataclass(frozen=True)
class Connection:
    """A provider's name and settings. The `connect` function of its package creates the `Provider`."""

    name: ProviderName = "evolink"
    settings: dict[str, Any] = field(default_factory=dict, repr=False)
    """Keyword arguments for that `connect`, such as `api_key`. Omitted ones come from the environment."""

    def open(self, clock: Clock = time.time, transport: httpx.AsyncBaseTransport | None = None) -> Provider:
        """Create the provider without making a request."""
        if self.name not in _PACKAGES:
            raise InputError(f"`provider` must be one of {', '.join(PROVIDER_NAMES)}, got {self.name!r}.")
        package = importlib.import_module(f"{__name__}.{_PACKAGES[self.name]}")
        provider: Provider = package.connect(clock=clock, transport=transport, **self.settings)
        return provider
