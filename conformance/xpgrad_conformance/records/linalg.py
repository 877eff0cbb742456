"""To come."""

from xpgrad_conformance.cases import Record

RECORDS: list[Record] = []
