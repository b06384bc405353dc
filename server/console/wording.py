"""Word an error for a page or for the API. Neither speaks of options or commands."""

from covey.core.errors import CoveyError


def for_page(error: CoveyError) -> str:
    remedy = error.remedy
    if remedy and remedy.advice:
        return f"{error.cause}; {remedy.advice}"
    if remedy and remedy.kind == "parameter":
        return f"{error.cause}; {remedy.worded(lambda name: name.replace('_', ' '))}"
    return error.cause


def for_api(error: CoveyError) -> str:
    if error.remedy and error.remedy.kind == "parameter":
        return f"{error.cause}; {error.remedy.worded('`{}`'.format)}"
    return for_page(error)
