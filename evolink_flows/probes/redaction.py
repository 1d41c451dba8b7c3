"""Make a service's or a library's message fit for a public bug report."""

import re
import tempfile
from pathlib import Path

from evolink_flows.core.text import redact_secrets

_URL = re.compile(r"(https?://[^\s/]+)/[^\s\"']*", re.IGNORECASE)
"""The path of a result URL can be its only secret."""
_MASKED_KEY = re.compile(r"\bsk-[\w*.…-]+")
_FUNDS_WORD = re.compile(r"(?<!/)(balance|credit|quota|limit|remain|余额|额度)", re.IGNORECASE)
_NUMBER = re.compile(r"(?<![A-Za-z0-9_./])(?<!HTTP )[0-9]+([.,][0-9]+)*")


def redact_message(message: str) -> str:
    """Remove tokens, URL paths, the user's directories, and the amounts in a message about the account's funds."""
    message = _MASKED_KEY.sub("[secret]", _URL.sub(r"\1/…", redact_secrets(message)))
    for directory in (Path.cwd(), Path.home(), Path(tempfile.gettempdir())):
        if directory.name:
            message = re.sub(rf"{re.escape(str(directory))}[^\s:,\"']*", "[path]", message)
    return _NUMBER.sub("[number]", message) if _FUNDS_WORD.search(message) else message
