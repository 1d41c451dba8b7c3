"""Copy results to a directory or bucket under the user's names, beside a metadata file."""
