import pytest

from evolink_flows.core.text import redact_secrets, strip_url_credentials, strip_url_signature

URL = "https://cdn.example/a.png"


@pytest.mark.parametrize(
    "signature",
    [
        "X-Amz-Algorithm=A&X-Amz-Credential=C&X-Amz-Date=D&X-Amz-Expires=1&X-Amz-SignedHeaders=h&X-Amz-Signature=S",
        "X-Goog-Signature=S&X-Goog-Date=D&X-Goog-Expires=1",
        "AWSAccessKeyId=A&Expires=1&Signature=S",
        "Policy=P&Signature=S&Key-Pair-Id=K",
        "sv=2024&st=1&se=2&sr=b&sp=r&sig=S",
        "token=T&expires=1",
    ],
)
def test_strip_url_signature_keeps_other_parameters(signature):
    assert strip_url_signature(f"{URL}?{signature}") == URL
    assert strip_url_signature(f"{URL}?versionId=7&{signature}&w=2#top") == f"{URL}?versionId=7&w=2#top"


@pytest.mark.parametrize("query", ["token=file-7", "sig=3", "expires=1&se=2", "", "a=1&&b"])
def test_parameters_that_may_identify_a_file_are_not_a_signature(query):
    assert strip_url_signature(f"{URL}?{query}") == f"{URL}?{query}"


def test_strip_url_credentials_keeps_ordinary_queries():
    text = f"See {URL}?design=2&keyword=kite&author=x and https://me:pw@b.example/?api_key=K&page=2&token=T."
    expected = f"See {URL}?design=2&keyword=kite&author=x and https://b.example/?page=2"
    assert strip_url_credentials(text) == expected


def test_redact_secrets_removes_whole_queries_and_keys():
    assert redact_secrets(f"GET {URL}?x=SECRET with sk-0123456789abcdef") == f"GET {URL} with [secret]"
