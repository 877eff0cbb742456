"""The records. Each file here that has a list named RECORDS is a family."""

import importlib
import pkgutil

from xpgrad_conformance.cases import Record

FAMILIES: dict[str, list[Record]] = {
    found.name: module.RECORDS
    for found in pkgutil.iter_modules(__path__)
    if hasattr(module := importlib.import_module(f"{__name__}.{found.name}"), "RECORDS")
}
RECORDS = [record for records in FAMILIES.values() for record in records]
