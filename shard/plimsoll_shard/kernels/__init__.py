"""The operations that layers are written in.

Each module here is one operation, with its definition in plain torch. `cpu/` and `cuda/` hold tuned
versions, which replace the definitions one at a time and are tested against them.
"""
