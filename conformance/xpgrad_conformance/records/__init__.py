"""The records, in one file for each family."""

from xpgrad_conformance.cases import Record
from xpgrad_conformance.records import (
    creation,
    edges,
    elementwise,
    fourier,
    indexing,
    layers,
    linalg,
    methods,
    optimizers,
    products,
    randomness,
    reductions,
    shapes,
    special,
    standard,
    transforms,
)

FAMILIES: dict[str, list[Record]] = {
    "elementwise": elementwise.RECORDS,
    "reductions": reductions.RECORDS,
    "products": products.RECORDS,
    "shapes": shapes.RECORDS,
    "creation": creation.RECORDS,
    "indexing": indexing.RECORDS,
    "methods": methods.RECORDS,
    "layers": layers.RECORDS,
    "optimizers": optimizers.RECORDS,
    "randomness": randomness.RECORDS,
    "linalg": linalg.RECORDS,
    "fourier": fourier.RECORDS,
    "special": special.RECORDS,
    "transforms": transforms.RECORDS,
    "standard": standard.RECORDS,
    "edges": edges.RECORDS,
}
RECORDS = [record for records in FAMILIES.values() for record in records]
