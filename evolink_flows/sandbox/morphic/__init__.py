"""Morphic Direct: the documented tool route, and tools known only from a third-party client."""
