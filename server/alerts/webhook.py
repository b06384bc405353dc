"""One signed POST, in the form of Standard Webhooks."""

import base64
import hmac
from datetime import datetime
from urllib.parse import urlsplit

from covey.core.system.address import is_loopback

_TIMEOUT_S = 5.0


def post(url: str, secret: bytes, name: str, body: bytes, now: datetime) -> str | None:
    """What went wrong, if anything. It never quotes the URL, which is often a secret."""
    import httpx

    time = str(int(now.timestamp()))
    signature = hmac.digest(secret, f"{name}.{time}.".encode() + body, "sha256")
    headers = {
        "content-type": "application/json",
        "webhook-id": name,
        "webhook-timestamp": time,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
    proxied = not is_loopback(urlsplit(url).hostname or "")
    try:
        with httpx.stream(
            "POST", url, content=body, headers=headers, timeout=_TIMEOUT_S, trust_env=proxied
        ) as reply:
            return None if reply.is_success else f"the webhook answered {reply.status_code}"
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        return f"the webhook did not answer ({type(error).__name__})"
