"""The identity of user code: its name, its bound arguments and its source."""
