"""An in-process notebook with autosave on."""

import pytest

from nbcheckpoint.autosave.saver import Autosaver
from nbcheckpoint.autosave.trigger import AutosaveTrigger
from nbcheckpoint.restore.operations import restore_rows
from nbcheckpoint.storage import flushing
from nbcheckpoint.tracking.process import InitialProcessState


class AutosavedNotebook:
    def __init__(self, notebook, directory):
        self.notebook = notebook
        self._directory = directory
        self._start_saver()

    @property
    def entries(self):
        return self.saver.index.entries

    @property
    def variables(self):
        return self.notebook.variables

    def run_cell(self, source, **trigger_fields):
        """Execute `source` and save. Return the warnings."""
        self.notebook.execute(source)
        return self.save(AutosaveTrigger("cell 1", source, **trigger_fields))

    def save(self, trigger):
        warnings = self.saver.save_changes(self.notebook.context, trigger)
        flushing.wait_until_flushed()
        return warnings

    def crash(self):
        """Start with an empty namespace, without marking the stored index as stale."""
        self.close()
        self.notebook.restart()
        self._start_saver()

    def restore(self):
        """Restore the notebook's last state, and return the report."""
        rows = self.notebook.list_rows()
        report = restore_rows(self.notebook.context, rows, is_explicit=False, saver=self.saver)
        self.save(AutosaveTrigger(restored_names=report.autosaved_variables))
        return report

    def close(self):
        self.saver._detector.stop_tracking()

    def _start_saver(self):
        context = self.notebook.context
        self.saver = Autosaver(context, InitialProcessState.capture(), str(self._directory))
        self.saver.start_tracking([])


@pytest.fixture
def autosaved(notebook, tmp_path):
    autosaved_notebook = AutosavedNotebook(notebook, tmp_path)
    yield autosaved_notebook
    autosaved_notebook.close()
