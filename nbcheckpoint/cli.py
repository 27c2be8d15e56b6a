"""The entry point of the `nbcheckpoint` command."""

import gc
import io
import sys
from pathlib import Path

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.management.commands import CommandContext, run_command

_INTERRUPTED_EXIT_STATUS = 130  # 128 + SIGINT, as shells report it


def main() -> None:
    """Run the command in `sys.argv` on the store of the working directory."""
    gc.disable()  # In a large store, collections take a third of the time and free nothing.
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a pipe uses a legacy code page.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        run_command(sys.argv[1:], CommandContext(Path.cwd()), "nbcheckpoint")
    except CheckpointError as error:
        sys.exit(f"nbcheckpoint: {error}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_EXIT_STATUS)
    finally:
        gc.freeze()  # This skips the collection at exit.
