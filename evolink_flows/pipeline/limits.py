"""The limits that docs/pipelines.md states."""

MAX_FILE_BYTES = 250_000
MAX_DOCUMENT_VALUES = 20_000
MAX_DOCUMENT_CHARACTERS = 1_000_000
"""This limit and the previous one apply after YAML aliases are expanded."""
MAX_DOCUMENT_DEPTH = 20
MAX_STEPS = 50
MAX_CANDIDATES = 100
MAX_ATTEMPTS = 10
MAX_GENERATIONS_PER_ROW = 1_000
MAX_GENERATIONS = 1_000_000
