import os

# Tests run side by side, where torch's idle threads would spin on the cores that the others need.
# OpenMP reads this when torch is imported, and forked servers inherit it.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
