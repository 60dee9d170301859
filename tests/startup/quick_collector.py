"""Importing this has Python's collector run seldom, and not at all when a test's process exits.

By default it takes a third of a short process that imports torch, and the tests start hundreds.
"""

import atexit
import gc
import os

gc.set_threshold(100_000)
if "PYTEST_CURRENT_TEST" in os.environ:  # in pytest itself, newer Tritons would print the leaks
    atexit.register(gc.freeze)
