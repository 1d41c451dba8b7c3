"""EvoLink: the catalogue, the account, the REST routes and the file service."""
