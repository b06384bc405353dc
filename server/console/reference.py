"""The API's OpenAPI document, and a page made from it."""

from collections import defaultdict
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse

from covey.server.console.context import Context, RequestContext
from covey.server.console.routing import Router

router = Router()
_ERROR = {
    "description": "400 bad input, 401 no token, 403 not in its scopes, 409 refused by a rule",
    "content": {
        "application/json": {
            "schema": {"type": "object", "properties": {"error": {"type": "string"}}}
        }
    },
}


@router.page("/api/openapi.json", "nothing")
def openapi(context: Context) -> Response:
    return JSONResponse(_document(context))


@router.page("/api", "a user")
def reference_page(context: Context) -> Response:
    document, groups = _document(context), defaultdict(list)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            groups[operation["tags"][0]].append((method.upper(), path, operation))
    return context.page("reference.html", groups=groups, schemas=document["components"]["schemas"])


def _document(context: RequestContext) -> dict[str, Any]:
    """FastAPI's own, with errors as Covey gives them."""
    document: dict[str, Any] = context.request.app.openapi()
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for name in "HTTPValidationError", "ValidationError":
        document["components"]["schemas"].pop(name, None)
    for methods in document["paths"].values():
        for operation in methods.values():
            operation["responses"].pop("422", None)
            operation["responses"]["4XX"] = _ERROR
    return document
