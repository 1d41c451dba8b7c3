"""Test doubles that the provider contract tests share."""

from types import SimpleNamespace

import httpx

from evolink_flows.sandbox import Request

NO_DEADLINE = SimpleNamespace(has_passed=lambda: False)
PASSED_DEADLINE = SimpleNamespace(has_passed=lambda: True)


def forward_to_sandbox(sandbox, request):
    """Return the sandbox's response to an httpx request, without a socket."""
    response = sandbox.handle(
        Request(request.method, str(request.url), dict(request.headers), request.content)
    )
    return httpx.Response(response.status, headers=response.headers, content=response.body)
