"""EvoLink's hosted MCP server, which shares its account with the REST routes."""
