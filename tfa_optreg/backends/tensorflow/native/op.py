"""Registers the op that runs native loops, through the C API that device plug-ins use."""

import ctypes
import itertools
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import llvmlite.binding as llvm
import tensorflow as tf

from tfa_optreg import private
from tfa_optreg.backends.tensorflow.native import kernel, lanes
from tfa_optreg.backends.tensorflow.native.plans import Batch, Plans
from tfa_optreg.backends.tensorflow.native.writing import Module, keep_for_good

OP_NAME = "TfaOptregLoops"

_ATTRIBUTES = ("key: int", "N: int >= 0", "T: list(type)", "dtype: {float, double}")
_INPUTS = ("variables: N * resource", "tensors: T")
_OUTPUT = "sums: dtype"


class RegisteredOp:
    """The engine's `LoopOp`. A process can have only one."""

    def __init__(self) -> None:
        self._execute = private.find(tf, "python.eager.execute.execute")
        self._context = private.find(tf, "python.eager.context.context_safe")
        if private.find(tf, "python.framework.op_def_registry.get")(OP_NAME) is not None:
            # TensorFlow would abort the process.
            raise RuntimeError("another copy of tfa_optreg has registered the op")
        self._compiler = Compiler()
        codes = {name: tf.as_dtype(name).as_datatype_enum for name in lanes.TYPES}
        self._plans = Plans(self._compiler.addresses, codes)

        api = _CApi()
        module = kernel.module()
        symbols = {name: api.address(name) for name in module.imported() if name.startswith("TF_")}
        symbols[kernel.NEWEST_PLAN] = ctypes.addressof(self._plans.newest)
        functions = self._compiler.addresses(module, symbols)
        _define_op(api)
        _register_kernel(api, functions["create"], functions["compute"])

    def takes(self, dtype: str) -> bool:
        return self._compiler.has_float16 if dtype == "float16" else dtype in lanes.TYPES

    def threads(self) -> int:
        """As many as one of TensorFlow's own ops would use."""
        configured = tf.config.threading.get_intra_op_parallelism_threads()
        from_environment = os.environ.get("TF_NUM_INTRAOP_THREADS", "").strip()
        if configured <= 0 and from_environment.isdigit():
            configured = int(from_environment)
        return configured if configured > 0 else len(os.sched_getaffinity(0))

    def __call__(
        self, batch: Batch, handles: Sequence[tf.Tensor], tensors: Sequence[tf.Tensor]
    ) -> tf.Tensor:
        return self.with_key(self._plans.key_for(batch), handles, tensors, batch.dtype)

    def with_key(
        self, key: int, handles: Sequence[tf.Tensor], tensors: Sequence[tf.Tensor], dtype: str
    ) -> tf.Tensor:
        inputs = [*handles, *tensors]
        types = [tensor.dtype.as_datatype_enum for tensor in tensors]
        code = tf.as_dtype(dtype).as_datatype_enum
        if tf.executing_eagerly():
            attributes = ("key", key, "N", len(handles), "T", types, "dtype", code)
            return self._execute(OP_NAME.encode(), 1, inputs, attributes, self._context())[0]
        value = tf.compat.v1.AttrValue
        protos = {
            "key": value(i=key),
            "N": value(i=len(handles)),
            "T": value(list=value.ListValue(type=types)),
            "dtype": value(type=code),
        }
        return tf.compat.v1.get_default_graph().create_op(OP_NAME, inputs, attrs=protos).outputs[0]


class _CApi:
    def __init__(self) -> None:
        # The functions are spread over two libraries, and a handle of this one finds them all.
        # It is opened only if TensorFlow has already loaded it.
        path = Path(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2")
        self._library = ctypes.CDLL(str(path), os.RTLD_NOLOAD)

    def address(self, name: str) -> int:
        return ctypes.cast(self._library[name], ctypes.c_void_p).value or 0

    def call(self, name: str, *arguments: int | str) -> int:
        """For functions that take pointers, flags and texts, and give a pointer or nothing."""
        function = self._library[name]
        function.restype = ctypes.c_void_p
        as_c = [
            each.encode() if isinstance(each, str) else ctypes.c_void_p(each) for each in arguments
        ]
        return function(*as_c) or 0

    def call_checked(self, name: str, *arguments: int | str) -> None:
        """For functions that take a status last."""
        status = self.call("TF_NewStatus")
        try:
            self.call(name, *arguments, status)
            if self._library["TF_GetCode"](ctypes.c_void_p(status)):
                message = ctypes.string_at(self.call("TF_Message", status))
                raise RuntimeError(message.decode())
        finally:
            self.call("TF_DeleteStatus", status)


def _define_op(api: _CApi) -> None:
    builder = api.call("TF_NewOpDefinitionBuilder", OP_NAME)
    for attribute in _ATTRIBUTES:
        api.call("TF_OpDefinitionBuilderAddAttr", builder, attribute)
    for description in _INPUTS:
        api.call("TF_OpDefinitionBuilderAddInput", builder, description)
    api.call("TF_OpDefinitionBuilderAddOutput", builder, _OUTPUT)
    api.call("TF_OpDefinitionBuilderSetIsStateful", builder, True)
    unknown_shape = api.address("TF_ShapeInferenceContextSetUnknownShape")
    api.call("TF_OpDefinitionBuilderSetShapeInferenceFunction", builder, unknown_shape)
    api.call_checked("TF_RegisterOpDefinition", builder)


def _register_kernel(api: _CApi, create: int, compute: int) -> None:
    nothing_to_delete = 0
    builder = api.call("TF_NewKernelBuilder", OP_NAME, "CPU", create, compute, nothing_to_delete)
    api.call_checked("TF_RegisterKernelBuilder", OP_NAME, builder)


# Compiling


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
