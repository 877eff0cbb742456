"""Who takes part. Each library has a module here, which only its own process imports.

Such a module has `start(device)`, which opens the device and returns the versions in use, and for
each mode a function from a problem and a device to a `Trainer`. One that runs the numerical
programs also has `program`, from the same to a `Caller`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple, SupportsFloat

from numpy.typing import NDArray

from harness.workloads import PROGRAMS, Problem


class Trainer(NamedTuple):
    #: Queues one training step, and returns the loss from before its update.
    step: Callable[[], SupportsFloat]
    #: Waits until every queued step is done.
    synchronize: Callable[[], object]


class Caller(NamedTuple):
    #: Queues one call of a program.
    step: Callable[[], Any]
    synchronize: Callable[[], object]
    #: Takes what `step` returned, and gives its arrays on the host, the value first.
    download: Callable[[Any], list[NDArray[Any]]]


@dataclass(frozen=True)
class Contender:
    library: str
    mode: str
    devices: tuple[str, ...] = ("cpu", "gpu")
    #: Whether its first step is so slow that it is taken beside those of others, when allowed.
    compiles_long: bool = False
    #: The workloads that it can't run, and why.
    unable: dict[str, str] = field(default_factory=dict)
    #: Whether it takes part in the core workloads, and in the numerical programs.
    trains: bool = True
    runs_programs: bool = False
    #: Environment variables for its process.
    environment: dict[str, str] = field(default_factory=dict)

    def enters(self, workload: str) -> bool:
        return self.runs_programs if workload in PROGRAMS else self.trains

    def prepare(self, problem: Problem, device: str) -> Trainer | Caller:
        mode = "program" if problem.name in PROGRAMS else self.mode
        return getattr(self.load(), mode)(problem, device)

    def load(self) -> ModuleType:
        return importlib.import_module(f"{__name__}.with_{self.library}")


#: Has XLA put whole loops into CUDA graphs, which by default it leaves to the host.
_LOOPS_IN_GRAPHS = (
    "--xla_gpu_enable_command_buffer=FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE "
    "--xla_gpu_graph_min_graph_size=1"
)

CONTENDERS = {
    "xpgrad": Contender("xpgrad", "jitted", runs_programs=True),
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
    "jax": Contender("jax", "jitted", compiles_long=True, runs_programs=True),
    "jax-while": Contender(
        "jax",
        "jitted",
        devices=("gpu",),
        compiles_long=True,
        trains=False,
        runs_programs=True,
        environment={"XLA_FLAGS": _LOOPS_IN_GRAPHS},
    ),
}
