"""The numba twin of `numerics.reference`. Only `numerics.native` imports it, and only to compile it."""
