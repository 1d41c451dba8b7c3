import base64
import json
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

CALLBACK = "http://127.0.0.1:5/oauth/callback"
# The example pair of RFC 7636.
VERIFIER, CHALLENGE = (
    "dBjftJeZ4CVP-mB92K27uhbUJU1p1r_wW1gFWFOEjXk",
    "E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM",
)


def request_token(client, **form):
    form["resource"] = f"{client.sandbox.base_url}/mcp"
    return client.send_request("POST", "/oauth/token", urlencode(form).encode(), None).json


def refresh_tokens(client, tokens, client_id):
    return request_token(
        client, grant_type="refresh_token", refresh_token=tokens["refresh_token"], client_id=client_id
    )


@pytest.mark.parametrize("verifier", [VERIFIER, "wrong"])
def test_token_grant_validates_pkce_verifier(client, verifier):
    resource = client.send_request("GET", "/.well-known/oauth-protected-resource/mcp").json
    server = client.send_request(
        "GET", f"{resource['authorization_servers'][0]}/.well-known/oauth-authorization-server"
    ).json
    client_id = client.send_request(
        "POST", server["registration_endpoint"], {"redirect_uris": [CALLBACK]}
    ).json["client_id"]
    common = {"client_id": client_id, "redirect_uri": CALLBACK, "resource": resource["resource"]}
    parameters = {
        "response_type": "code",
        "state": "s",
        "code_challenge": CHALLENGE,
        "code_challenge_method": "S256",
    }
    location = client.download_file(
        f"{server['authorization_endpoint']}?{urlencode(common | parameters)}"
    ).headers["Location"]
    callback = dict(parse_qsl(urlsplit(location).query))
    assert (callback["state"], callback["iss"]) == ("s", server["issuer"])

    tokens = request_token(
        client, **common, grant_type="authorization_code", code=callback["code"], code_verifier=verifier
    )
    assert tokens.get("error") == (None if verifier == VERIFIER else "invalid_grant")


def test_tokens_expire_and_rotate(client):
    first = client.sandbox.sign_in()
    claims = json.loads(base64.urlsafe_b64decode(first["access_token"].split(".")[1] + "=="))
    client.token, client.time = first["access_token"], claims["exp"]
    assert client.send_rpc("check_balance").json["error"] == "invalid_token"

    client.token = refresh_tokens(client, first, first["client_id"])["access_token"]
    assert client.call_tool("check_balance")["sandbox"] is True
    assert refresh_tokens(client, first, first["client_id"])["error"] == "invalid_grant"


def test_ended_session_cannot_submit(client):
    tokens = client.sandbox.sign_in()
    client.sandbox.end_sessions()
    result = client.call_tool("generate_image", model="z-image-turbo", prompt="x")
    assert (result["error"]["category"], result["charged"], client.books.tasks) == (
        "connection_ended",
        "no",
        [],
    )
    assert refresh_tokens(client, tokens, tokens["client_id"])["error"] == "invalid_grant"


def test_mcp_server_rejects_api_key(client):
    client.token = "sk-one"
    response = client.send_rpc("generate_image").response
    assert (response.status, client.books.paid_calls) == (401, 1)
    assert "resource_metadata=" in response.headers["WWW-Authenticate"]
