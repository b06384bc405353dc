"""Serve the engineer's calls as routes."""

from types import ModuleType
from typing import Annotated, Any

from fastapi import Body, Query

from covey.server.access.roles import Scope
from covey.server.api.call import Call, Listing
from covey.server.api.training import Launch
from covey.server.console.routing import Router
from covey.server.console.visit import Visiting

Listed = Annotated[Listing, Query()]


def area_of(name: str, *modules: ModuleType) -> Router:
    area = Router(name)
    for module in modules:
        for value in vars(module).values():
            if isinstance(value, Call):
                _serve(area, value)
    return area


def admit(visit: Visiting, asked: Launch) -> None:
    """Leaving out a subject shows that the fleet knows them, and which robots are theirs."""
    if asked.without:
        visit.require(Scope.SUBJECTS_READ)


def _serve(area: Router, call: Call[Any, Any]) -> None:
    def route(visit: Visiting, asked: Any) -> Any:
        for scope in call.scopes:
            visit.require(scope)
        if isinstance(asked, Launch):
            admit(visit, asked)
        return call(visit.fleet, asked)

    source = Query() if call.method == "GET" else Body()
    route.__name__, route.__doc__ = call.function.__name__, call.function.__doc__
    route.__annotations__ |= {"asked": Annotated[call.takes, source], "return": call.gives}
    area.api(call.method, call.path, call.scopes[0])(route)
