"""For the programs that tests start. A fifth of their time would go into collecting torch's and flytekit's objects."""

import atexit
import gc
import os

gc.set_threshold(200_000)
atexit.register(gc.freeze)
os.register_at_fork(after_in_child=lambda: atexit.unregister(gc.freeze))  # A worker looks for open files as it ends.
