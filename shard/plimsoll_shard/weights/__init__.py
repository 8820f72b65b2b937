"""Reads checkpoints, a few rows at a time.

`stored` finds each tensor in its file, and `checkpoint` checks names, shapes and dtypes.
`matrix_reader` makes a `Matrix` of a float or quantized layer, and `loader` gives each layer the
slices that its spec declares. The kernels then copy a `Matrix` into their own layout.

Three modules decode the quantized formats, all to one `QuantizedMatrix`: `gptq_awq`, `row_major`
for every other checkpoint, and `rounding` for floats that are quantized as they load.
"""
