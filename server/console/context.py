"""One request: who makes it, what they may do, and the answers that a page can give."""

import base64
import hmac
import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import Depends, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from markupsafe import Markup

from covey.server.access.credentials import Bearer
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.console import navigation
from covey.server.console.templating import TEMPLATES
from covey.server.fleet import Fleet

SESSION, GUEST, _NOTICE = "covey_session", "covey_guest", "covey_notice"
FROM_SCRIPT = "x-covey-form"  # a form that console.js sent, whose page is still open


@dataclass(frozen=True)
class RequestContext:
    request: Request
    fleet: Fleet  # which records the user beside each act
    bearer: Bearer | None

    @property
    def user(self) -> Bearer:
        if self.bearer is None:
            raise HTTPException(401, "sign in first")
        return self.bearer

    @property
    def caller(self) -> Caller:
        return Caller(self.fleet, self.user, report_tasks=self.request.app.state.report_tasks)

    def may(self, scope: str) -> bool:
        return self.bearer is not None and self.caller.may(Scope(scope))

    def page(self, template: str, status: int = 200, /, **values: Any) -> Response:
        cookies = self.request.cookies
        guest = cookies.get(GUEST) or secrets.token_urlsafe(24)
        shared = {
            "context": self,
            "csrf": csrf_token(cookies[SESSION] if self.bearer and SESSION in cookies else guest),
            "menu": navigation.menu(self.bearer.scopes if self.bearer else frozenset()),
            "notice": _notice(cookies.get(_NOTICE, "")),
        }
        response = HTMLResponse(TEMPLATES.get_template(template).render(shared | values), status)
        if not self.bearer:
            self.set_cookie(response, GUEST, guest)
        if _NOTICE in cookies:
            response.delete_cookie(_NOTICE)
        return response

    def result(self, template: str, /, **values: Any) -> Response:
        """A fragment to show under the form that was sent, which keeps what was typed."""
        html = TEMPLATES.get_template(template).render(values | {"context": self})
        if FROM_SCRIPT in self.request.headers:
            return JSONResponse({"html": html})
        return self.page("result.html", result=Markup(html))

    def redirect(self, path: str, notice: str = "") -> Response:
        """Go to a page, and say there what the form did."""
        response: Response = RedirectResponse(path, 303)
        if FROM_SCRIPT in self.request.headers:
            response = JSONResponse({"go": path})
        if notice:
            text = base64.urlsafe_b64encode(json.dumps(notice[:400]).encode()).decode()
            self.set_cookie(response, _NOTICE, text, max_age_s=60)
        return response

    def set_cookie(
        self, response: Response, name: str, value: str, max_age_s: int | None = None
    ) -> None:
        secure = self.fleet.settings.console.origin.startswith("https:")
        response.set_cookie(name, value, max_age_s, httponly=True, samesite="lax", secure=secure)


def _context(request: Request) -> RequestContext:
    context: RequestContext = request.state.context  # the route's guard has put it there
    return context


Context = Annotated[RequestContext, Depends(_context)]


def csrf_token(cookie: str) -> str:
    return hmac.digest(cookie.encode(errors="replace"), b"form", "sha256").hex()


def download(data: bytes, name: str, kind: str = "application/octet-stream") -> Response:
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    return Response(data, media_type=kind, headers={"content-disposition": disposition})


def document(html: str | bytes) -> Response:
    """A page that stands alone, such as a dossier. It may have its own styles, and no script."""
    return HTMLResponse(html, headers=_SANDBOX)


_SANDBOX: Mapping[str, str] = {
    "content-security-policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'; "
    "img-src data:; media-src data:; frame-ancestors 'self'"
}


def _notice(cookie: str) -> str:
    with suppress(ValueError, RecursionError):
        return str(json.loads(base64.urlsafe_b64decode(cookie)))
    return ""
