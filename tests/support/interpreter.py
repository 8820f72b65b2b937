"""Turns on Triton's interpreter, for the kernels that are defined from here on.

Most of the interpreter's time goes to working out the same types again for each operation, and to
setting up its language again for each call. Both are done once here. The arithmetic is unchanged.
"""

import os
from dataclasses import replace
from functools import cache
from types import SimpleNamespace


@cache
def interpret_kernels():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    # These checks are computed, but only reported in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    _repair_loop_bounds(interpreter)
    _set_up_the_language_once(interpreter)
    _cache_types(interpreter)


def _repair_loop_bounds(interpreter):
    """Triton 3.6 interprets a loop's bound with int() of a 1-D array, which numpy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_and_repair(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_repair


def _set_up_the_language_once(interpreter):
    """It is never restored, so this process cannot compile kernels."""
    patch_language, modules = interpreter._patch_lang, set()
    permanent = SimpleNamespace(restore=lambda: None)

    def patch_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            patch_language(function)
        return permanent

    interpreter._patch_lang = patch_once


def _cache_types(interpreter):
    """A type's name identifies it, and is much quicker to hash than the type."""
    from triton.language import block_type, tensor
    from triton.language.semantic import TritonSemantic

    _memoize(interpreter, "_get_np_dtype", lambda dtype: dtype.name)
    _memoize(block_type, "to_ir", lambda block, _: block.name)
    _memoize(block_type, "with_element_ty", lambda block, element: (block.name, element.name))
    _memoize(
        TritonSemantic,
        "computation_type_impl",
        lambda _, a, is_scalar, b, *flags: (a.name, is_scalar, b.name, flags),
    )

    initialize, fields_by_type = tensor.__init__, {}

    def initialize_from_cache(self, handle, dtype):
        if dtype.name not in fields_by_type:
            initialize(self, None, dtype)
            fields_by_type[dtype.name] = vars(self)
        self.__dict__ = {**fields_by_type[dtype.name], "handle": handle}

    tensor.__init__ = initialize_from_cache


def _memoize(owner, name, key_of):
    function, results = getattr(owner, name), {}

    def memoized(*arguments):
        key = key_of(*arguments)
        if key not in results:
            results[key] = function(*arguments)
        return results[key]

    setattr(owner, name, memoized)
