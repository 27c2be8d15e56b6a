"""A process that imports IPython and nbcheckpoint once, and forks a kernel for each request."""

import gc
import io
import os
import signal
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from tests.faults import faulty_disk

faulty_disk.install_interceptors()

import probe  # noqa: E402
from IPython.core.interactiveshell import InteractiveShell  # noqa: E402
from preloading import import_engine, index_modules  # noqa: E402
from traitlets.config import Config  # noqa: E402

from nbcheckpoint.cache.context import get_current_context  # noqa: E402
from nbcheckpoint.remote.backends.registry import create_backend, resolve_remote_url  # noqa: E402
from nbcheckpoint.remote.sync import require_replica  # noqa: E402
from nbcheckpoint.storage import flushing  # noqa: E402
from tests.faults import cells, power_failures  # noqa: E402

_CONFIG = {"HistoryManager": {"enabled": False}, "InteractiveShell": {"xmode": "Minimal"}}


class KernelService:
    """The methods that a test calls in a forked kernel, through `ForkedKernel.call_method`."""

    def __init__(self):
        self.root = ""
        self.recorder = None

    def start_shell(self, root, directory, log_path, variables):
        os.dup2(os.open(log_path, os.O_RDWR | os.O_APPEND | os.O_CREAT), probe.LOG_DESCRIPTOR)
        os.environ.update(variables)
        os.chdir(directory)
        self.root = root
        shell.starting_dir = directory
        faulty_disk.replace_observers(root)
        shell.user_ns["work"] = probe.work
        shell.extension_manager.load_extension("nbcheckpoint")
        self._store = get_current_context().store

    def run_cell(self, cell):
        """Return the text that `cell` printed, and the name of its exception or ""."""
        with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
            result = shell.run_cell(cell, store_history=True)
        error = result.error_before_exec or result.error_in_exec
        return stdout.getvalue() + stderr.getvalue(), type(error).__name__ if error else ""

    def compute_digests(self, names):
        return cells.compute_digests(shell.user_ns, names)

    def delete_variables(self, names):
        for name in names:
            shell.user_ns.pop(name, None)

    def wait_until_durable(self):
        """Wait for the background threads, and return whether every flush and upload succeeded."""
        flushing.flush_grown_packs()  # Its timer would take a second.
        flushing.wait_until_flushed()
        flushing.wait_until_limits_enforced()
        is_flushed = not flushing.take_flush_errors()
        store = self._store
        is_uploaded = not store.settings.remote or require_replica(store).wait_for_uploads()
        return is_flushed and is_uploaded

    def replace_observers(self, *observers):
        return faulty_disk.replace_observers(self.root, *observers)

    def start_recording(self, guarantees, failure_modes, *injectors):
        with faulty_disk.suspend_observers():  # The upload thread must not flush in between.
            self.recorder = power_failures.ImageRecorder(self.root, guarantees, failure_modes)
            self.replace_observers(*injectors, self.recorder)

    def set_guarantees(self, guarantees):
        """Tell the recorder what the user has been told so far."""
        with faulty_disk.suspend_observers():
            self.recorder.guarantees = guarantees
            self.recorder.record_images(f"after {guarantees}")


def serve_requests(connection):
    service = KernelService()
    while True:
        method_name, *arguments = connection.recv()
        connection.send(getattr(service, method_name)(*arguments))


def warm_up_caches():
    """Import and cache everything that the tests' cells need, so that no forked kernel has to."""
    with tempfile.TemporaryDirectory() as directory:
        service = KernelService()
        original_variables = dict(os.environ)
        variables = {"JUPYTER_DATA_DIR": directory, "NBCHECKPOINT_REMOTE": f"{directory}/remote"}
        service.start_shell(directory, directory, f"{directory}/log", variables)
        for cell in cells.WARM_UP_CELLS:
            text, error = service.run_cell(cell)
            assert not error, text
        service.wait_until_durable()
        shell.extension_manager.unload_extension("nbcheckpoint")
        shell.reset()
        os.chdir("/")
        os.environ.clear()
        os.environ.update(original_variables)
    # Creating a client loads botocore's API descriptions, and sends no request.
    url = "dynamodb://dummy:dummy@table?region=us-east-1&endpoint=http://127.0.0.1:1"
    create_backend(resolve_remote_url(url))
    index_modules()
    gc.collect()
    gc.freeze()


if __name__ == "__main__":
    requests = Connection(int(sys.argv[1]))
    shell = InteractiveShell.instance(config=Config(_CONFIG))
    import_engine()
    warm_up_caches()
    # A request is the pid of a kernel to kill, 0 to fork a kernel, or None to exit.
    while (pid := requests.recv()) is not None:
        if pid:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        else:
            connection = Connection(recv_handle(requests))
            if not (pid := os.fork()):
                try:
                    serve_requests(connection)
                except EOFError:
                    os._exit(0)
                except BaseException:
                    sys.__excepthook__(*sys.exc_info())
                    os._exit(1)
            connection.close()
        requests.send(pid)
    os._exit(0)
