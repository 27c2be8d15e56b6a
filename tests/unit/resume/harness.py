"""Execution of checkpointed cells in the test's own process, without a shell."""

import ast
import linecache
from dataclasses import dataclass, field
from textwrap import dedent

from nbcheckpoint.cells.execution import CellExecution
from nbcheckpoint.cells.lookup import CacheMiss, CellLookup
from nbcheckpoint.errors import StopExecution
from nbcheckpoint.instrumentation.module_annotations import CompileMode
from nbcheckpoint.resume.controller import RunDisplay
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.storage import flushing
from nbcheckpoint.storage.adoption import request_adoption
from nbcheckpoint.storage.manifest import CheckpointStatus
from nbcheckpoint.tracking.outputs import OutputRecording

SUM_LOOP = """
    total = 0
    for x in range(4):
        total += x
        print(x)
"""


@dataclass
class CellOutcome:
    execution: CellExecution | None = None
    error: BaseException | None = None
    warnings: dict[str, str] = field(default_factory=dict)

    def set_warning(self, topic, text):
        self.warnings[topic] = text


def register_source(source):
    """Return a filename under which `source` can be retrieved, as that of a cell can."""
    filename = f"<cell {hash(source)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    return filename


def restart_with(notebook, setup):
    """Restart `notebook`, and run the plain cell `setup`."""
    notebook.restart()
    notebook.execute(compile(dedent(setup), register_source(dedent(setup)), "exec"))


def look_up_cell(notebook, source, **options):
    request = notebook.make_request(dedent(source), **options)
    return CellLookup(
        request, notebook.context.create_resolver(), ast.parse(request.source)
    ).find_hit()


def run_cell(notebook, source, **options):
    """Run or resume `source`, which must have no hit, and save or abort it."""
    request = notebook.make_request(dedent(source), **options)
    resolver = notebook.context.create_resolver()
    miss = CellLookup(request, resolver, ast.parse(request.source)).find_hit()
    assert isinstance(miss, CacheMiss)
    outcome = CellOutcome()
    display = RunDisplay(lambda *_: None, outcome.set_warning, ("traceback", "print_exc"))
    execution = CellExecution(request, resolver, miss, OutputRecording(), display, CompileMode())
    outcome.execution = execution
    try:
        tree = execution.instrument_tree(ast.parse(request.source))
        notebook.execute(compile(tree, register_source(request.source), "exec"))
    except (Exception, StopExecution) as error:
        outcome.error = error
    finally:
        execution.stop()
    if outcome.error:
        is_paused = isinstance(outcome.error, StopExecution)
        execution.abort(CheckpointStatus.PAUSED if is_paused else CheckpointStatus.FAILED)
    else:
        execution.save_result(UNBOUND)
    execution.release()
    flushing.wait_until_flushed()
    return outcome


def adopt_latest(notebook, outcome):
    """Make the next run of the cell adopt the last checkpoint of `outcome`."""
    checkpoint = outcome.execution.latest_checkpoint
    request_adoption(notebook.store, notebook.context.notebook, "cell", checkpoint)
