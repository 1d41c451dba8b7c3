"""EvoLink: its prices, model inputs, response formats and REST API."""
