"""Submit, poll, download and check generations until each one has ended."""
