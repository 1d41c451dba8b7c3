"""Value types and utilities for all layers. This package imports no other package of `evolink_flows`."""

VERSION = "0.3.0.dev0"
