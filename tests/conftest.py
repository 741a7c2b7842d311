"""Settings for the whole suite."""

import os

from hypothesis import settings

# Each test process has a core of its own, so torch's and BLAS's thread pools would only fight.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
