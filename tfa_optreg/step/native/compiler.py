"""Has llvmlite compile modules for this CPU. Their code stays until the process ends."""

import itertools
import threading
from collections.abc import Mapping

import llvmlite.binding as llvm

from tfa_optreg.step.native.lifetime import keep_for_good
from tfa_optreg.step.native.writing import Module


class Compiler:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features()
        # Otherwise LLVM would convert by a function that this process may lack.
        self.has_float16 = bool(features.get("f16c") or features.get("fp-armv8"))
        self._machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=llvm.get_host_cpu_name(),
            features=features.flatten(),
            reloc="pic",
            codemodel="small",
        )
        # This linker raises for a missing symbol, where the older MCJIT would abort.
        self._linker = llvm.create_lljit_compiler(use_jit_link=True)
        keep_for_good(self._linker)
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def addresses(self, module: Module, symbols: Mapping[str, int] | None = None) -> dict[str, int]:
        """Where the module's functions are. It may use `symbols` and the C library."""
        with self._lock:
            library = llvm.JITLibraryBuilder().add_object_img(self._object_code(module))
            library.add_current_process()
            for name, address in (symbols or {}).items():
                library.import_symbol(name, address)
            for name in module.exported:
                library.export_symbol(name)
            linked = library.link(self._linker, f"tfa_optreg{next(self._numbers)}")
            keep_for_good(linked)
            return {name: linked[name] for name in module.exported}

    def _object_code(self, module: Module) -> bytes:
        parsed = llvm.parse_assembly(module.text())
        parsed.triple = self._machine.triple
        parsed.data_layout = str(self._machine.target_data)
        parsed.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        # The loops have their lanes already, so these would only lengthen the wait.
        options.loop_vectorization = options.loop_interleaving = options.loop_unrolling = False
        builder = llvm.create_pass_builder(self._machine, options)
        builder.getModulePassManager().run(parsed, builder)
        return bytes(self._machine.emit_object(parsed))
