"""Visitors to the console: in this process, and in Chromium."""

import re

from fastapi.testclient import TestClient

from covey.server.access import credentials, users
from covey.server.access.roles import Role, scopes_of
from covey.server.console.app import console
from covey.server.console.context import SESSION

HOSTILE = "<script>alert(1)</script>\"'&/../%2F {{7*7}}"


def user_with(fleet, *roles):
    with fleet.reading() as connection:
        known = {user.name for user in users.listed(connection)}
    name = "+".join(roles)
    return name if name in known else users.add(fleet, name, roles).name


class Visitor(TestClient):
    def submit(self, path, files=None, **fields):
        """As console.js does. The answer has `go`, `html` or `error`."""
        page = self.get("/account" if SESSION in self.cookies else "/sign-in").text
        fields["csrf"] = re.search(r'name="csrf" value="(\w+)"', page)[1]
        return self.post(path, data=fields, files=files, headers={"x-covey-form": "1"})


class Site:
    def __init__(self, fleet):
        self.fleet, self.app = fleet, console(fleet)

    def guest(self):
        return Visitor(self.app, self.fleet.settings.console.origin, follow_redirects=False)

    def user(self, *roles):
        """With a session for the pages, and a token of all their scopes for the API."""
        visitor, name = self.guest(), user_with(self.fleet, *roles)
        visitor.cookies[SESSION] = credentials.open_session(self.fleet, name, "password")
        token = credentials.create_token(self.fleet, name, "test", scopes_of(map(Role, roles)))
        visitor.headers["authorization"] = f"Bearer {token}"
        return visitor


class Tab:
    """A script error, a breach of the content policy or a request elsewhere is a fault."""

    def __init__(self, chromium, fleet, folder):
        self._fleet, self._folder, self.faults = fleet, folder, []
        self.origin = fleet.settings.console.origin
        size = {"width": 1280, "height": 800}
        self.page = page = chromium.new_context(base_url=self.origin, viewport=size).new_page()
        page.set_default_timeout(90_000)
        page.on("dialog", self._answer)
        page.on("pageerror", self.faults.append)
        page.on(
            "console", lambda said: "Content Security" in said.text and self.faults.append(said)
        )
        page.on("request", self._check)
        page.on("response", lambda reply: reply.status >= 500 and self.faults.append(reply))

    def signed_in(self, *roles):
        self.page.goto(credentials.sign_in_link(self._fleet, user_with(self._fleet, *roles)))
        self.press("Continue")
        self.sees("The link works only once")
        return self

    def follow(self, name):
        self.page.get_by_role("link", name=name, exact=True).first.click()

    def fill(self, label, value):
        self.page.get_by_label(label).first.fill(str(value))

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).first.click()

    def sees(self, text):
        self.page.get_by_role("main").get_by_text(text).first.wait_for()

    def look(self, name):
        """Take a picture, wide and on a phone, where nothing may stick out sideways."""
        page = self.page
        page.wait_for_load_state()
        for width, suffix in (390, "-narrow"), (1280, ""):
            page.set_viewport_size({"width": width, "height": 800})
            page.screenshot(path=self._folder / f"{name}{suffix}.png", full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        unnamed = "input:not([type=hidden], [aria-label], label *), img:not([alt])"
        assert page.locator(unnamed).count() == 0, name

    def _answer(self, dialog):
        if dialog.type != "confirm":
            self.faults.append(dialog.message)
        dialog.accept()

    def _check(self, request):
        if not request.url.startswith(("http://127.0.0.1:", "data:")):
            self.faults.append(request.url)
