"""Render the quote, summaries, result files, the gallery and cost reports."""
