"""Number grids, blocks, schemes and the arithmetic on them. Importing this does not import numba."""
