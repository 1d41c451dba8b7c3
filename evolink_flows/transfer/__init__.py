"""Download task outputs from their URLs into a store."""
