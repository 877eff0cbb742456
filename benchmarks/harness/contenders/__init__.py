"""Who takes part. Each library has a module here, which only its own process imports.

Such a module has `start(device)`, which opens the device and returns the versions in use, and for
each mode a function from a problem and a device to a `Trainer`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import NamedTuple, SupportsFloat


class Trainer(NamedTuple):
    #: Queues one training step, and returns the loss from before its update.
    step: Callable[[], SupportsFloat]
    #: Waits until every queued step is done.
    synchronize: Callable[[], object]


@dataclass(frozen=True)
class Contender:
    library: str
    mode: str
    devices: tuple[str, ...] = ("cpu", "gpu")
    #: Whether its first step is so slow that it is taken beside those of others, when allowed.
    compiles_long: bool = False
    #: The workloads that it can't run, and why.
    unable: dict[str, str] = field(default_factory=dict)

    def load(self) -> ModuleType:
        return importlib.import_module(f"{__name__}.with_{self.library}")


CONTENDERS = {
    "xpgrad": Contender("xpgrad", "jitted"),
    "torch-eager": Contender("torch", "eager"),
    "torch-graph": Contender("torch", "graphed", devices=("gpu",)),
    "torch-compile": Contender(
        "torch",
        "compiled",
        compiles_long=True,
        unable={
            "lstm": "torch.compile does not trace nn.LSTM",
            "pinn": "torch.compile has no double backward",
        },
    ),
    "jax": Contender("jax", "jitted", compiles_long=True),
}
