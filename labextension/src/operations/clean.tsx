/** The Clean command and its confirmation dialog. */

import { Dialog, showDialog } from '@jupyterlab/apputils';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { TranslationBundle } from '@jupyterlab/translation';
import * as React from 'react';

import { usePagination } from '../components/common';
import { formatSize } from '../format';
import { showProgress, showSuccess } from '../notifications';
import type { ICleanupReport } from '../schema';
import type { ServerClient } from '../server';

const PAGE_SIZE = 10;

/** List the deletable versions in the store of `notebook`, and delete those if confirmed. */
export async function cleanStore(
  notebook: NotebookPanel,
  client: ServerClient,
  trans: TranslationBundle
): Promise<void> {
  const path = notebook.context.localPath;
  const plan = await client
    .fetchCleanupPlan(path)
    .finally(showProgress(trans.__('Searching for old versions…')));
  if (!plan.is_worth_asking) {
    const message = trans.__(
      'Nothing to clean: every version is in use or pinned. To delete a checkpoint, invalidate it first.'
    );
    showSuccess(message, trans);
    return;
  }
  const { button } = await showDialog({
    title: trans.__('Delete these versions to free %1?', formatSize(plan.freed)),
    body: <CleanupPlan plan={plan} trans={trans} />,
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: trans.__('Delete') })],
    defaultButton: 0
  });
  if (button.accept) {
    const report = await client
      .deleteVersions(path, plan.ids)
      .finally(showProgress(trans.__('Deleting…')));
    const message = trans._n(
      'Deleted %1 version and freed %2.',
      'Deleted %1 versions and freed %2.',
      report.ids.length,
      formatSize(report.freed)
    );
    showSuccess(message, trans);
  }
}

/** The dialog's body: a table of the version counts and sizes in `plan`. */
function CleanupPlan({ plan, trans }: { plan: ICleanupReport; trans: TranslationBundle }) {
  const [entries, showMoreButton] = usePagination(plan.names, PAGE_SIZE, trans);
  const tableRows = entries.map(({ name, old, invalidated, freed }) => {
    const counts = [
      old && trans._n('%1 old version', '%1 old versions', old),
      invalidated && trans.__('%1 invalidated', invalidated)
    ];
    return [name, counts.filter(Boolean).join(', '), formatSize(freed)];
  });
  if (plan.leftovers) {
    tableRows.push([trans.__('(orphaned files)'), '', formatSize(plan.leftovers)]);
  }
  return (
    <div className="nbcheckpoint-cleanupPlan">
      <table>
        <tbody>
          {tableRows.map(([name, counts, size]) => (
            <tr key={name}>
              <td>{name}</td>
              <td>{counts}</td>
              <td>{size}</td>
            </tr>
          ))}
        </tbody>
      </table>
      {showMoreButton}
      <p>
        {trans.__(
          'This applies to all notebooks in the list, and cannot be undone. For each name, the newest valid version, the unfinished run with the most progress and all pinned versions are kept.'
        )}
      </p>
      {plan.has_remote && (
        <p>
          {trans.__(
            'Invalidated versions are also deleted from the remote. Old complete versions are kept there.'
          )}
        </p>
      )}
    </div>
  );
}
