"""One fork server for the loader workers of a test process and of the ranks that it forks.

The server preloads this module and the test modules, so that a worker starts in milliseconds.
"""

import multiprocessing
import multiprocessing.forkserver
import multiprocessing.util
import os
import sys
import threading

_server = multiprocessing.forkserver._forkserver


def start_fork_server():
    """Start the server, unless it is running. It imports in the background until a worker needs it."""
    modules = [name for name in sys.modules if name.startswith("tests.")]
    multiprocessing.set_forkserver_preload([*modules, "torchdata.stateful_dataloader"])
    multiprocessing.forkserver.ensure_running()


def use_inherited_fork_server():
    """Call this in a forked rank. Python would ask `waitpid` about the server, which is not this process's child."""
    _server.ensure_running = lambda: None


def _exit_with_parent(_):
    """Ranks end by SIGKILL, which a worker does not notice, since torch watches the server as its parent."""

    def wait_and_exit():
        multiprocessing.parent_process().join()
        os._exit(1)

    if os.getppid() != multiprocessing.parent_process().pid:
        threading.Thread(target=wait_and_exit, daemon=True).start()


multiprocessing.util.register_after_fork(_server, _exit_with_parent)
