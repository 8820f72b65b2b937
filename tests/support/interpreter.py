"""Turns on Triton's interpreter, for the kernels that are defined from here on."""

import os
from dataclasses import replace


def interpret_kernels():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import GridExecutor, InterpretedFunction, interpreter_builder

    # These checks are computed, but only reported in debug mode.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

    launch, call, prepared = GridExecutor.__call__, InterpretedFunction.__call__, set()

    def launch_afresh(*arguments, **options):
        prepared.clear()
        return launch(*arguments, **options)

    # It prepares its whole language anew at each inner call, which is most of the time it takes.
    def call_prepared(function, *arguments, **options):
        if function.fn.__module__ in prepared:
            return function.rewrite()(*arguments, **options)
        prepared.add(function.fn.__module__)
        return call(function, *arguments, **options)

    GridExecutor.__call__, InterpretedFunction.__call__ = launch_afresh, call_prepared
