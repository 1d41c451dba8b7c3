"""Evaluate EvoLink's pricing rules for a row's input, exactly and without network access."""

from evolink_flows.providers.evolink.pricing.durations import MediaDurations
from evolink_flows.providers.evolink.pricing.pricer import Pricer

__all__ = ["MediaDurations", "Pricer"]
