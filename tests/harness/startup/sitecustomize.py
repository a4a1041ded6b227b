"""scripts/test.sh has each Python process of the tests run this first."""

import atexit
import gc

# Importing torch makes many objects and little garbage. By default the collector walks them again
# and again, and several times more at exit.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
