"""Numba's compiler, made to optimise a kernel once and as a whole.

Left alone, Numba optimises each function three times and makes machine code of it, and does all that again in each
caller. That would be most of the wait for a first batch. tests/base/test_compiling.py pins the private names used here.

A kernel compiles quickly if it keeps to numbers, pointers, records, tuples and helpers. Each of NumPy's functions, and
even `min`, costs a compilation of its own. It cannot use inner functions or `with`, and all its branches are typed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numba
from numba.core import compiler, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import register_pass
from numba.core.errors import NumbaError
from numba.core.registry import cpu_target
from numba.core.typed_passes import IRLegalization
from numba.extending import lower_builtin, type_callable

#: Numba's passes for parts of Python that kernels do not use. Each would go through all the code.
UNUSED_PASSES = {
    *("with_lifting", "inline_closure_likes", "rewrite_semantic_constants", "dead_branch_prune", "nopython_rewrites"),
    *("make_function_op_code_to_jit_function", "inline_inlinables", "inline_overloads", "find_literally"),
    *("literal_unroll", "LiteralPropagation"),
}


class _Effort(NamedTuple):
    level: int = 3
    vectorises: bool = True
    unrolls: bool = False


#: By their code: the kernels that LLVM works on more or less than usual.
_efforts: dict[Any, _Effort] = {}


class _HelperLibrary(JITCodeLibrary):
    """It only holds LLVM's intermediate code, for the kernels that link it."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = str(self.codegen.target_data)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelLibrary(JITCodeLibrary):
    """It runs LLVM's optimiser once, when all helpers have been linked."""

    effort = _Effort()
    _optimize_functions = _HelperLibrary._optimize_functions

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == llvm.Linkage.linkonce_odr:  # a helper, which is dropped once it has been inlined
                function.linkage = llvm.Linkage.internal
        options = llvm.create_pipeline_tuning_options(speed_level=self.effort.level)
        options.loop_vectorization, options.slp_vectorization = self.effort.vectorises, False
        options.loop_unrolling = options.loop_interleaving = self.effort.unrolls
        builder = llvm.create_pass_builder(self.codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _RememberingTypes:
    """Numba's typing context, which would try all overloads anew for each `a + b`, in each round of inference."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._resolved = functools.cache(lambda called, given: context.resolve_function_type(called, given, {}))

    def resolve_function_type(self, called: Any, arguments: Any, named: Any) -> Any:
        if named:
            return self._context.resolve_function_type(called, arguments, named)
        return self._resolved(called, tuple(arguments))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


_remembering = functools.cache(_RememberingTypes)


@register_pass(mutates_CFG=False, analysis_only=True)
class _Legalization(IRLegalization):
    """Numba's pass ends each variable's life with a statement of its own. Only counted references need that."""

    _name = "gpufeed_legalization"

    def run_pass(self, state: Any) -> bool:
        models = state.targetctx.data_model_manager
        counted = any(models[kind].contains_nrt_meminfo() for kind in set(state.typemap.values()))
        return counted and super().run_pass(state)


class _Compiler(compiler.Compiler):
    def define_pipelines(self) -> Any:
        self.state.typingctx = _remembering(self.state.typingctx)
        (pipeline,) = super().define_pipelines()
        kept = [(kind, about) for kind, about in pipeline.passes if kind.name() not in UNUSED_PASSES]
        pipeline.passes[:] = [(_Legalization if kind is IRLegalization else kind, about) for kind, about in kept]
        return [pipeline]


class KernelCompiler(_Compiler):
    """The `pipeline_class` of a kernel."""

    def define_pipelines(self) -> Any:
        library = self.state.library = _KernelLibrary(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        library.effort = _efforts.get(self.state.func_id.code, _Effort())
        library.enable_object_caching()
        return super().define_pipelines()


def c_function(function: Any, signature: Any, pipeline: type, cache: bool) -> Any:
    """`numba.cfunc`, at first without most of Numba's NumPy, which imports SciPy and so outlasts most kernels."""
    build = numba.cfunc(signature, cache=cache, pipeline_class=pipeline, error_model="numpy")
    context = cpu_target.target_context
    with global_compiler_lock:
        context.load_additional_registries = _load_plain_python
        try:
            return build(function)
        except (NumbaError, NotImplementedError, ImportError):
            pass  # it needs more, or has a fault that the next attempt reports
        finally:
            del context.load_additional_registries
        return build(function)


def _load_plain_python() -> None:
    from numba.core.runtime import rtsys
    from numba.cpython import builtins, iterators, mathimpl, numbers, rangeobj, tupleobj  # noqa: F401
    from numba.np import arrayobj  # noqa: F401  # it has the records

    rtsys.initialize(cpu_target.target_context)
    cpu_target.target_context.install_registry(mathimpl.registry)


def unrolled(kernel: Any) -> Any:
    """Let LLVM unroll this kernel's loops. That doubles its work, and pays only for short loops without vectors."""
    _efforts[kernel.__code__] = _Effort(unrolls=True)
    return kernel


def lightly_optimised(kernel: Any) -> Any:
    """Halve LLVM's work, for a kernel whose loops have nothing to vectorise, or do that themselves."""
    _efforts[kernel.__code__] = _Effort(level=1, vectorises=False)
    return kernel


def helper(function: Callable[..., Any]) -> Any:
    """Let kernels call `function`, which is compiled into them.

    It gets whole constants and int32s as int64s, so that it is not translated anew for each.
    """

    @functools.cache
    def translated(arguments: tuple[Any, ...]) -> Any:
        flags, typing, target = compiler.Flags(), cpu_target.typing_context, cpu_target.target_context
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.nrt = True
        flags.error_model = "numpy"
        library = _HelperLibrary(target.codegen(), function.__name__)
        return compiler.compile_extra(typing, target, function, arguments, None, flags, {}, library, _Compiler)

    @functools.wraps(function)
    def signature(*arguments: Any) -> Any:
        widened = (types.int64 if kind == types.int32 else types.unliteral(kind) for kind in arguments)
        return translated(tuple(widened)).signature

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = translated(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, values)

    type_callable(function)(lambda _: signature)
    lower_builtin(function, types.VarArg(types.Any))(generate)
    return function
