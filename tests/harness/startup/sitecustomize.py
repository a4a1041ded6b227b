"""scripts/test.sh has each Python process of the tests run this first."""

import gc

# Importing torch makes many objects and little garbage. By default the collector walks them again
# and again.
gc.set_threshold(100_000)
