"""The operations that layers are written in.

Each module here is one operation, with its "definition": a reference implementation in plain torch.
`cpu/` and `cuda/` hold tuned kernels. Each replaces one definition, and is tested against it.
"""
