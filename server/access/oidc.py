"""Sign in through an OpenID Connect provider: the code flow, with PKCE."""

import base64
import hashlib
import os
import secrets
import unicodedata
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import httpx
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet

from covey.core.errors import RefusedError
from covey.core.system.address import is_loopback
from covey.server.settings.console import Provider, is_private

SECRET_VARIABLE = "COVEY_OIDC_SECRET"
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "ES256", "ES384"]
_PERSONAL_ACCOUNTS = "9188040d-6c67-4c5b-b112-36a304b66dad"  # the Entra tenant that anyone can join


def begin(provider: Provider, callback: str) -> tuple[str, str]:
    """Where to send the browser, and the secret that it must keep until it is back."""
    verifier = secrets.token_urlsafe(48)
    query = {
        "response_type": "code",
        "client_id": provider.client_id,
        "redirect_uri": callback,
        "scope": "openid email profile",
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
) -> tuple[str, list[str]]:
    """The provider's id for the person, and the addresses that it vouches are theirs."""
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
    audiences = claims["aud"] if isinstance(claims["aud"], list) else [claims["aud"]]
    if claims.get("azp", audiences[0] if len(audiences) == 1 else None) != provider.client_id:
        raise RefusedError("the provider's token was issued to another client")
    addresses = _verified_email(claims) + _tenant_name(claims)
    if not addresses and "email_verified" not in claims and "userinfo_endpoint" in endpoints:
        bearer = {"authorization": f"Bearer {answer.get('access_token')}"}
        more = _json("GET", endpoints["userinfo_endpoint"], headers=bearer)
        if more.get("sub") != claims["sub"]:  # OpenID Connect Core, 5.3.2
            raise RefusedError("the provider's UserInfo describes another person than its token")
        addresses = _verified_email(more)
    return f"{endpoints['issuer']} {claims['sub']}", list(filter(_is_plain, addresses))


def _verified_email(claims: Mapping[str, Any]) -> list[str]:
    """Entra ID has no `email_verified`. Its optional `xms_edov` says that it checked the domain."""
    verified = claims.get("email_verified", claims.get("xms_edov")) in (True, "true", "1")
    return [str(claims["email"])] if verified and claims.get("email") else []


def _tenant_name(claims: Mapping[str, Any]) -> list[str]:
    """The sign-in name of a member of an Entra ID tenant, which only its administrators can set.

    That does not hold for a guest, whose `idp` is another, nor for `email`, nor for other
    providers' user names, which people choose themselves.
    """
    tenant, issuer = claims.get("tid"), claims["iss"]
    is_member = (
        tenant
        and tenant != _PERSONAL_ACCOUNTS
        and urlsplit(issuer).path.strip("/") in (tenant, f"{tenant}/v2.0")
        and claims.get("idp", issuer) == issuer
        and claims.get("acct", 0) in (0, "0")
    )
    name = claims.get("upn") or claims.get("preferred_username")
    return [str(name)] if is_member and name else []


def _is_plain(address: str) -> bool:
    """Names are folded, so another mailbox, as with a Kelvin sign for a K, could match a user."""
    folded = unicodedata.normalize("NFKC", address).casefold()
    same = len(folded) == len(address) and all(
        given.isascii() or given == plain for given, plain in zip(address, folded, strict=True)
    )
    return same and "@" in address and address.isprintable() and " " not in address


def _endpoints(provider: Provider) -> dict[str, str]:
    issuer = provider.issuer.rstrip("/")
    found = _json("GET", f"{issuer}/.well-known/openid-configuration")
    names = "issuer", "authorization_endpoint", "token_endpoint", "jwks_uri"
    urls = {name: str(found.get(name, "")) for name in names}
    if found.get("userinfo_endpoint"):
        urls["userinfo_endpoint"] = str(found["userinfo_endpoint"])
    if "{tenantid}" in urls["issuer"]:
        raise RefusedError(f"{issuer} admits every tenant; put your tenant's id in the issuer")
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
