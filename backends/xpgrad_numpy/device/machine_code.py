"""From LLVM IR to functions that can be called."""

from __future__ import annotations

import weakref
from typing import Any

from llvmlite import binding as llvm

from xpgrad.compiler.cache import cached
from xpgrad_numpy.device.llvm_lock import exclusively
from xpgrad_numpy.device.processor import Processor


def _target_machine(processor: Processor, level: int) -> Any:
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, opt=level, jit=True)


def object_code(source: str, processor: Processor, level: int) -> bytes:
    machine, context = _target_machine(processor, level), llvm.create_context()
    with llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The source has its vectors and its tiles already. LLVM's full pipeline would double
        # the time, and find nothing that instruction selection does not.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_sccp_pass()
        passes.add_simplify_cfg_pass()
        passes.add_dead_code_elimination_pass()
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        passes.run(module, llvm.create_pass_builder(machine, options))
        return bytes(machine.emit_object(module))


class MachineCode:
    """A compiled module, loaded for as long as this object lives."""

    def __init__(self, source: str, processor: Processor, hastily: bool = False) -> None:
        """`hastily` compiles in under half the time, to code that is a few times slower."""
        exclusively(self._load, source, processor, 0 if hastily and processor.is_x86 else 2)
        weakref.finalize(self, exclusively, self._engine.close).atexit = False

    def _load(self, source: str, processor: Processor, level: int) -> None:
        key = f"{llvm.llvm_version_info} {processor} {level}\n{source}"
        code = cached(key, lambda: object_code(source, processor, level))
        machine = _target_machine(processor, level)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(exclusively(self._engine.get_function_address, name))

    def share_for_ever(self, name: str) -> None:
        """Lets the modules that are loaded from now on call this function."""
        exclusively(llvm.add_symbol, name, self.address(name))
        self._engine.detach()
