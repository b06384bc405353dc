"""Single sign-on against loopback providers that answer as Entra ID, Okta and Keycloak do."""

import base64
import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from joserfc import jwt
from joserfc.jwk import RSAKey

from covey.core.system.files import scratch_writes
from covey.server.access import users
from covey.server.settings.console import Console, Provider
from tests.server.console.support import Site
from tests.support import World

TENANT = "3f2a9c1e-5b7d-4e08-9a61-0c4d8e2b7f35"
PERSONAL = "9188040d-6c67-4c5b-b112-36a304b66dad"
PATHS = {
    "entra": f"/{TENANT}/v2.0",
    "personal": f"/{PERSONAL}/v2.0",
    "okta": "",
    "keycloak": "/realms/staff",
}
KIM, OTHER = "kim@example.com", "other@example.com"
VERIFIED = {"email": KIM, "email_verified": True}
MEMBER = {"tid": TENANT, "oid": "1", "ver": "2.0"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        state, issuer = self.server, self.server.issuer
        if self.path.endswith("/.well-known/openid-configuration"):
            names = "authorization_endpoint", "token_endpoint", "jwks_uri", "userinfo_endpoint"
            self.reply({"issuer": issuer} | {name: f"{issuer}/{name}" for name in names})
        elif self.path.endswith("jwks_uri"):
            public = state.key.as_dict(private=False)
            for_encryption = public | {"kid": "other", "use": "enc", "alg": "RSA-OAEP"}
            self.reply({"keys": [for_encryption, public | {"use": "sig", "issuer": issuer}]})
        else:
            allowed = self.headers["authorization"] == "Bearer opaque"
            self.reply({"sub": "person"} | state.user_info, allowed)

    def do_POST(self):
        state, now = self.server, int(time.time())
        form = dict(parse_qsl(self.rfile.read(int(self.headers["content-length"])).decode()))
        digest = hashlib.sha256(form["code_verifier"].encode()).digest()
        proved = base64.urlsafe_b64encode(digest).decode()[:-1] == state.asked["code_challenge"]
        claims = {"iss": state.issuer, "aud": "covey", "sub": "person", "iat": now}
        claims |= {"exp": now + 300, "nonce": state.asked["nonce"]} | state.claims
        if "profile" not in state.asked["scope"]:
            claims.pop("preferred_username", None)
        token = jwt.encode({"alg": "RS256", "kid": state.key.kid}, claims, state.key)
        self.reply({"id_token": token, "access_token": "opaque", "token_type": "Bearer"}, proved)

    def reply(self, fields, allowed=True):
        self.send_response(200 if allowed else 401)
        self.end_headers()
        self.wfile.write(json.dumps(fields).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def signs_in(tmp_path_factory):
    """Whether someone with these claims gets in as Kim, who has never signed in."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server, scratch_writes():
        server.key = RSAKey.generate_key(2048, {"kid": "signing"})
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        site = Site(World(tmp_path_factory.mktemp("sign-on") / "fleet").fleet)
        fleet = site.fleet

        def attempt(shape, claims, user_info):
            server.issuer = f"http://127.0.0.1:{server.server_port}{PATHS[shape]}"
            server.claims, server.user_info = claims, user_info
            console = Console(oidc=Provider(issuer=server.issuer, client_id="covey"))
            fleet.settings = fleet.settings.model_copy(update={"console": console})
            users.add(fleet, KIM, ["officer"])
            there = (guest := site.guest()).get("/sign-in/oidc").headers["location"]
            server.asked = dict(parse_qsl(urlsplit(there).query))
            back = {"state": server.asked["state"], "code": "code"}
            assert guest.get("/sign-in/oidc/callback", params=back).status_code < 500
            admitted = KIM in guest.get("/account").text
            users.remove(fleet, KIM)
            return admitted

        yield attempt
        server.shutdown()


@pytest.mark.parametrize(
    ("shape", "claims", "user_info"),
    [
        ("entra", MEMBER | {"preferred_username": "Kim@Example.com", "email": OTHER}, {}),
        ("entra", MEMBER | {"idp": "live.com", "email": KIM, "xms_edov": True}, {}),
        ("okta", {"email": KIM, "idp": "00o1", "preferred_username": KIM}, VERIFIED),
        ("okta", {}, VERIFIED),
        ("keycloak", VERIFIED | {"aud": ["covey", "account"], "azp": "covey", "typ": "ID"}, {}),
    ],
)
def test_a_person_whom_the_provider_vouches_for_gets_in(signs_in, shape, claims, user_info):
    assert signs_in(shape, claims, user_info)


@pytest.mark.parametrize(
    ("shape", "claims", "user_info"),
    [
        ("entra", MEMBER | {"preferred_username": OTHER, "email": KIM}, {"email": KIM}),
        ("entra", MEMBER | {"email": KIM, "xms_edov": False}, {"email": KIM}),
        ("entra", MEMBER | {"preferred_username": KIM, "idp": "live.com"}, {"email": KIM}),
        ("entra", {"tid": "another", "preferred_username": KIM}, {}),
        ("personal", {"tid": PERSONAL, "preferred_username": KIM}, {}),
        ("okta", {"email": KIM}, VERIFIED | {"email_verified": False}),
        ("okta", {"email": KIM}, VERIFIED | {"email": OTHER}),
        ("okta", {}, VERIFIED | {"sub": "someone else"}),
        ("keycloak", {"email": KIM, "email_verified": False, "preferred_username": KIM}, VERIFIED),
        ("keycloak", VERIFIED | {"email": "\N{KELVIN SIGN}im@example.com"}, {}),
        ("keycloak", VERIFIED | {"aud": ["covey", "wiki"], "azp": "wiki"}, {}),
        ("keycloak", VERIFIED | {"aud": ["covey", "wiki"]}, {}),
        ("keycloak", VERIFIED | {"azp": "wiki"}, {}),
        ("keycloak", VERIFIED | {"aud": "wiki", "azp": "covey"}, {}),
        ("keycloak", VERIFIED | {"iss": "https://id.example.com"}, {}),
        ("keycloak", VERIFIED | {"nonce": "of another sign-in"}, {}),
        ("keycloak", VERIFIED | {"exp": 1}, {}),
    ],
)
def test_no_other_claim_takes_over_an_account(signs_in, shape, claims, user_info):
    assert not signs_in(shape, claims, user_info)
