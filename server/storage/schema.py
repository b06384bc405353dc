"""Every table of a fleet."""

import importlib
import pkgutil

from sqlalchemy import MetaData

from covey.compliance import tables as shared
from covey.server.storage import tables


def schema() -> MetaData:
    for package in shared, tables:
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{module.name}")
    return shared.metadata
