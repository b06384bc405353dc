"""Sign in through an OpenID Connect provider: the code flow, with PKCE."""

import base64
import hashlib
import os
import secrets
from typing import Any
from urllib.parse import quote, urlsplit

import httpx
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet

from covey.core.address import is_loopback
from covey.core.errors import RefusedError
from covey.server.access.settings import Provider, is_private

SECRET_VARIABLE = "COVEY_OIDC_SECRET"
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "ES256", "ES384"]


def begin(provider: Provider, callback: str) -> tuple[str, str]:
    """Where to send the browser, and the secret that it must keep until it is back."""
    verifier = secrets.token_urlsafe(48)
    query = {
        "response_type": "code",
        "client_id": provider.client_id,
        "redirect_uri": callback,
        "scope": "openid email",
        "state": _hash(f"state {verifier}"),
        "nonce": _hash(f"nonce {verifier}"),
        "code_challenge": _hash(verifier),
        "code_challenge_method": "S256",
    }
    return str(
        httpx.URL(_endpoints(provider)["authorization_endpoint"]).copy_merge_params(query)
    ), verifier


def finish(
    provider: Provider, callback: str, verifier: str, state: str, code: str
) -> tuple[str, str | None]:
    """The provider's id for the person, and their e-mail address if it is verified."""
    if not (
        verifier
        and code
        and secrets.compare_digest(state.encode(), _hash(f"state {verifier}").encode())
    ):
        raise RefusedError("that sign-in was not begun in this browser, or was declined; try again")
    endpoints = _endpoints(provider)
    form = {
        "grant_type": "authorization_code",
        "code": code,
        "redirect_uri": callback,
        "code_verifier": verifier,
    }
    secret = os.environ.get(SECRET_VARIABLE)
    client: dict[str, Any] = {"data": form | {"client_id": provider.client_id}}
    if secret:
        client = {
            "data": form,
            "auth": (quote(provider.client_id, safe=""), quote(secret, safe="")),
        }
    answer = _json("POST", endpoints["token_endpoint"], **client)
    wanted = jwt.JWTClaimsRegistry(
        leeway=60,
        iss={"essential": True, "value": endpoints["issuer"]},
        aud={"essential": True, "value": provider.client_id},
        nonce={"essential": True, "value": _hash(f"nonce {verifier}")},
        sub={"essential": True},
        exp={"essential": True},
    )
    try:
        keys = KeySet.import_key_set(_json("GET", endpoints["jwks_uri"]))
        claims = jwt.decode(answer["id_token"], keys, _ALGORITHMS).claims
        wanted.validate(claims)
    except (JoseError, KeyError, TypeError, ValueError) as error:
        raise RefusedError(f"the provider's token does not verify: {error}") from None
    email = claims.get("email") if claims.get("email_verified") in (True, "true") else None
    return f"{endpoints['issuer']} {claims['sub']}", email and str(email)


def _endpoints(provider: Provider) -> dict[str, str]:
    issuer = provider.issuer.rstrip("/")
    found = _json("GET", f"{issuer}/.well-known/openid-configuration")
    names = "issuer", "authorization_endpoint", "token_endpoint", "jwks_uri"
    urls = {name: str(found.get(name, "")) for name in names}
    if urls["issuer"].rstrip("/") != issuer or not all(map(is_private, urls.values())):
        raise RefusedError(f"{issuer} does not describe itself as an OpenID provider under https")
    return urls


def _json(method: str, url: str, **options: Any) -> Any:
    proxied = not is_loopback(urlsplit(url).hostname or "")
    try:
        reply = httpx.request(method, url, timeout=10, trust_env=proxied, **options)
        return dict(reply.raise_for_status().json())
    except httpx.HTTPStatusError as error:
        raise RefusedError(
            f"the provider answered {error.response.status_code}; try again, or have an operator "
            f"check [console.oidc] and {SECRET_VARIABLE}"
        ) from None
    except (httpx.HTTPError, TypeError, ValueError) as error:
        raise RefusedError(f"the provider did not answer ({type(error).__name__})") from None


def _hash(text: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
