"""`doctor --live`: buy one generation, and test the assumptions about the service that runs rely on."""
