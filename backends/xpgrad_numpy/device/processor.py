"""What generated code has to know about the processor that runs it."""

from __future__ import annotations

import functools
from typing import NamedTuple

from llvmlite import binding as llvm

from xpgrad.core.dtypes import DType
from xpgrad_numpy.device.llvm_lock import exclusively


class Processor(NamedTuple):
    triple: str
    name: str
    #: As LLVM spells them: "+avx2,-avx512f,...".
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_masks(self) -> bool:
        """Whether it is quick to load and store some lanes of a vector."""
        return self.has("avx512bw")

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    def lanes(self, dtype: DType) -> int:
        """How many fit in a vector register."""
        return (64 if self.has("avx512f") else 32 if self.has("avx") else 16) // dtype.itemsize


@functools.cache
def host() -> Processor:
    return exclusively(_identify)


def _identify() -> Processor:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
