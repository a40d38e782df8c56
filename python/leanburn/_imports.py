"""A child that is forked while another thread imports a module waits for that module for ever, so a fork waits for our late imports."""

import os
import threading

# Hold it around every import that is not at the top of a module.
importing = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release)
