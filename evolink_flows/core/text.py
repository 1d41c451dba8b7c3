"""Sanitize untrusted text, and remove secrets from text that is shown."""

import re
from collections.abc import Callable

# Matched apart from its address, whose path may contain a space or an apostrophe.
_QUERY_STRING = re.compile(r"\?[^\s\"<>]*[^\s\"'<>]")
_ADDRESS_AND_QUERY = re.compile(r"(?<![^\s\"<>])([^\s\"<>?]*+)(\?[^\s\"<>]+)")
_SHOWN_PARAMETER = re.compile(r"([\w.-]{1,32})=[^=]")
_QUERY = re.compile(r"(https?://[^\s?#\"']+)\?[^\s\"']*")
_USERINFO = re.compile(r"(https?://)[^\s/@\"']+@", re.IGNORECASE)
_TOKEN = re.compile(r"\b(?:sk-|evup_|eyJ)[\w.-]{12,}")
_INVISIBLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]+")
_CREDENTIAL_PARAMETER = re.compile(r"sig|token|key|secret|credential|auth|hmac|jwt|expires")

_V4_FIELDS = "algorithm credential date expires signedheaders security-token signature-version"
_SIGNING_SCHEMES = tuple(
    (frozenset(required.split()), frozenset(f"{required} {optional}".split()))
    for required, optional in (
        *(
            (f"x-{vendor}-signature", " ".join(f"x-{vendor}-{name}" for name in _V4_FIELDS.split()))
            for vendor in ("amz", "goog", "oss", "tos")
        ),
        ("signature expires", "awsaccesskeyid googleaccessid ossaccesskeyid accesskeyid key-pair-id keyname "
            "urlprefix x-amz-security-token security-token"),
        ("signature policy key-pair-id", ""),  # CloudFront, custom policy
        ("sig sv", "st se sp sr spr sip si ss srt sdd ses skoid sktid skt ske sks skv saoid suoid scid"),  # Azure
        ("sig exp", ""),  # Cloudflare Images
        ("q-signature", "q-sign-algorithm q-ak q-sign-time q-key-time q-header-list q-url-param-list "
            "x-cos-security-token"),
        ("token expires", "token_path"),  # Bunny
        ("__token__", ""),  # Akamai
        ("hdnts", ""),
        ("auth_key", ""),  # Alibaba Cloud CDN
    )
)  # fmt: skip
"""For each scheme: the parameters that identify it, and all of its parameters. Row identity depends on this
table as 0.2.0 had it, so new schemes go in `_TOKEN_SCHEMES`."""

_TOKEN_SCHEMES = tuple(
    (re.compile(address), re.compile(parameter, re.IGNORECASE), frozenset(others.split()))
    for address, parameter, others in (
        # Supabase. Under /render/image/sign/ the token also has the transformation, so it stays.
        (r"/object/sign/", r"token=[\w.-]+", ""),
        (r"", r"ik-s=\w+", "ik-t"),  # ImageKit
        (r"\.imgix\.net/", r"s=[0-9a-f]{32}", "expires"),
        (r"", r"__cld_token__=[\w.~=%*/!-]+", ""),  # Cloudinary
        (r"//firebasestorage\.googleapis\.com/", r"token=[\w-]+", ""),
        (r"\.backblazeb2\.com/", r"authorization=[\w=%+/-]+", ""),
        (r"", r"token=\d{10,11}_[0-9a-f]{40,64}", ""),  # Fastly
    )
)
"""For each scheme: a pattern for the address, one for the signature parameter, and its other parameters.
After a change, raise `ledger.snapshot.SNAPSHOT_VERSION`, so that stored requests are hashed again."""


def strip_url_signature(url: str) -> str:
    """Remove the signature and expiry parameters of known object stores and CDNs, and keep all others."""
    return _strip_signature(url, url.partition("?")[0])


def strip_url_signatures(text: str) -> str:
    """Apply `strip_url_signature` to each URL in `text`. Row identity depends on this."""
    return _replace_queries(text, _strip_signature)


def strip_format_2_signatures(text: str) -> str:
    """Like `strip_url_signatures`, with only the schemes that 0.2.0 recognised."""
    return _replace_queries(text, lambda query, _: _strip_signature(query, None))


def strip_url_queries(text: str) -> str:
    return _replace_queries(text, lambda query, address: "" if "://" in address else query)


def list_changed_parameters(before: str, after: str) -> list[str]:
    """Return the names of the query parameters that differ. One without a value may be a secret, and is omitted."""
    old, new = (
        {text for _, query in _ADDRESS_AND_QUERY.findall(value) for _, text in _split_query(query)[1]}
        for value in (before, after)
    )
    return sorted({match[1] for text in old ^ new if (match := _SHOWN_PARAMETER.match(text))})


def strip_url_credentials(text: str) -> str:
    """Remove signatures, passwords and credential-like parameters from each URL in `text`."""
    if "://" not in text:
        return text
    text = _USERINFO.sub(r"\1", text)
    text = _QUERY_STRING.sub(lambda match: _strip_credential_parameters(match[0]), text)
    return strip_url_signatures(text)


def redact_secrets(message: str) -> str:
    """Make a provider's or library's message safe for a log: no tokens, and no URL queries at all."""
    return sanitize_line(_TOKEN.sub("[secret]", _USERINFO.sub(r"\1", _QUERY.sub(r"\1", message[:4000]))), 500)


def sanitize_line(text: str, max_length: int = 10_000) -> str:
    """Truncate to `max_length`, and replace control and bidirectional characters with spaces."""
    text = _INVISIBLE.sub(" ", text[: max_length + 1])
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _replace_queries(text: str, replace_query: Callable[[str, str], str]) -> str:
    """`replace_query` takes a query with its question mark, and the address before it."""
    if "://" not in text:
        return text
    return _ADDRESS_AND_QUERY.sub(lambda match: match[1] + replace_query(match[2], match[1]), text)


def _strip_signature(url: str, address: str | None) -> str:
    """`url` may be only the query. Without `address`, `_TOKEN_SCHEMES` do not apply."""
    prefix, parameters, fragment = _split_query(url)
    names = {name for name, _ in parameters}
    removed = {name for required, known in _SIGNING_SCHEMES if required <= names for name in known}
    for address_pattern, parameter_pattern, other_names in _TOKEN_SCHEMES:
        if address is not None and address_pattern.search(address):
            for name, text in parameters:
                if parameter_pattern.fullmatch(text):
                    removed |= {name, *other_names}
    if not removed:
        return url
    return _join_query(prefix, [text for name, text in parameters if name not in removed], fragment)


def _strip_credential_parameters(url: str) -> str:
    address, parameters, fragment = _split_query(url := strip_url_signature(url))
    kept = [text for name, text in parameters if not _is_credential_name(name)]
    return url if len(kept) == len(parameters) else _join_query(address, kept, fragment)


def _is_credential_name(name: str) -> bool:
    # Whole words only, so that `design`, `keyword` and `author` are kept.
    words = re.split(r"[-_.;]", name)
    return any(_CREDENTIAL_PARAMETER.fullmatch(word) for word in words) or name.endswith(
        ("signature", "token", "apikey", "secret", "password", "accesskeyid", "authorization")
    )


def _split_query(url: str) -> tuple[str, list[tuple[str, str]], str]:
    """Return the address, each parameter as (lowercase name, original text), and the fragment."""
    rest, hash_sign, fragment = url.partition("#")
    address, _, query = rest.partition("?")
    parameters = [(text.partition("=")[0].lower(), text) for text in query.split("&") if text]
    return address, parameters, hash_sign + fragment


def _join_query(address: str, parameters: list[str], fragment: str) -> str:
    return address + (f"?{'&'.join(parameters)}" if parameters else "") + fragment


def describe_exception(error: BaseException) -> str:
    return redact_secrets(f"{type(error).__name__}: {error}".removesuffix(": "))
