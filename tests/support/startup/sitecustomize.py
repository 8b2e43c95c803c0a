"""Has every Python process that a test starts collect garbage as seldom as the `farm` command does.

At Python's default, collections take a sixth of the time that importing PyTorch does.
"""

import gc

gc.set_threshold(100_000)
