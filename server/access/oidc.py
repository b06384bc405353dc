"""Sign in through an OpenID Connect provider: the code flow, with PKCE."""

import os
import secrets
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, urlsplit

import httpx
from authlib.integrations.httpx_client import OAuth2Client, OAuthError
from authlib.oidc.core import CodeIDToken
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet

from covey.core.errors import RefusedError
from covey.core.system.address import is_loopback
from covey.core.values import sha256
from covey.server.settings.console import Provider, is_private

SECRET_VARIABLE = "COVEY_OIDC_SECRET"
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "ES256", "ES384"]
_PERSONAL_ACCOUNTS = "9188040d-6c67-4c5b-b112-36a304b66dad"  # the Entra tenant that anyone can join


def begin(provider: Provider, callback: str) -> tuple[str, str]:
    """Return where to send the browser, and the secret that it must keep until it is back."""
    verifier = secrets.token_urlsafe(48)
    endpoint = _endpoints(provider)["authorization_endpoint"]
    with _client(provider, endpoint) as client:
        url, _ = client.create_authorization_url(
            endpoint,
            redirect_uri=callback,
            scope="openid email profile",
            code_verifier=verifier,
            state=_derive("state", verifier),
            nonce=_derive("nonce", verifier),
        )
    return url, verifier


def finish(
    provider: Provider, callback: str, verifier: str, state: str, code: str
) -> tuple[str, list[str]]:
    """Return the provider's id for the person, and the addresses that it vouches are theirs."""
    is_same_browser = secrets.compare_digest(state.encode(), _derive("state", verifier).encode())
    if not (verifier and code and is_same_browser):
        raise RefusedError("that sign-in was not begun in this browser, or was declined; try again")
    endpoints = _endpoints(provider)
    credentials = None
    if secret := os.environ.get(SECRET_VARIABLE):  # Authlib omits the encoding of RFC 6749, 2.3.1
        credentials = quote(provider.client_id, safe=""), quote(secret, safe="")
    with _client(provider, endpoints["token_endpoint"]) as client:
        tokens = client.fetch_token(
            endpoints["token_endpoint"],
            code=code,
            code_verifier=verifier,
            redirect_uri=callback,
            auth=credentials,
        )
    expected = {
        "iss": {"essential": True, "value": endpoints["issuer"]},
        "aud": {"essential": True, "value": provider.client_id},
        "sub": {"essential": True},
    }
    request = {"client_id": provider.client_id, "nonce": _derive("nonce", verifier)}
    try:
        keys = KeySet.import_key_set(_get(provider, endpoints["jwks_uri"]))
        token = jwt.decode(tokens["id_token"], keys, _ALGORITHMS)
        claims = CodeIDToken(token.claims, token.header, expected, request)
        claims.validate(leeway=60)
    except (JoseError, KeyError, TypeError, ValueError) as error:
        raise RefusedError(f"the provider's token does not verify: {error}") from None
    addresses = _verified_email(claims) + _tenant_name(claims)
    if not addresses and "email_verified" not in claims and "userinfo_endpoint" in endpoints:
        bearer = f"Bearer {tokens.get('access_token')}"
        user_info = _get(provider, endpoints["userinfo_endpoint"], authorization=bearer)
        if user_info.get("sub") != claims["sub"]:  # OpenID Connect Core, 5.3.2
            raise RefusedError("the provider's UserInfo describes another person than its token")
        addresses = _verified_email(user_info)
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
    metadata = _get(provider, f"{issuer}/.well-known/openid-configuration")
    names = "issuer", "authorization_endpoint", "token_endpoint", "jwks_uri"
    urls = {name: str(metadata.get(name, "")) for name in names}
    if metadata.get("userinfo_endpoint"):
        urls["userinfo_endpoint"] = str(metadata["userinfo_endpoint"])
    if "{tenantid}" in urls["issuer"]:
        raise RefusedError(f"{issuer} admits every tenant; put your tenant's id in the issuer")
    if urls["issuer"].rstrip("/") != issuer or not all(map(is_private, urls.values())):
        raise RefusedError(f"{issuer} does not describe itself as an OpenID provider under https")
    return urls


def _get(provider: Provider, url: str, **headers: str) -> Any:
    with _client(provider, url) as client:
        return dict(client.request("GET", url, withhold_token=True, headers=headers).json())


@contextmanager
def _client(provider: Provider, url: str) -> Iterator[OAuth2Client]:
    """A client for one URL. The environment's proxy is never used for a loopback address."""
    try:
        with OAuth2Client(
            provider.client_id,
            code_challenge_method="S256",
            timeout=10,
            trust_env=not is_loopback(urlsplit(url).hostname or ""),
            event_hooks={"response": [httpx.Response.raise_for_status]},
        ) as client:
            yield client
    except httpx.HTTPStatusError as error:
        raise RefusedError(
            f"the provider answered {error.response.status_code}; try again, or have an operator "
            f"check [console.oidc] and {SECRET_VARIABLE}"
        ) from None
    except (httpx.HTTPError, OAuthError, TypeError, ValueError) as error:
        raise RefusedError(f"the provider did not answer ({type(error).__name__})") from None


def _derive(purpose: str, verifier: str) -> str:
    """The state and the nonce both come from the verifier, so the browser keeps one secret."""
    return sha256(f"{purpose} {verifier}".encode())
