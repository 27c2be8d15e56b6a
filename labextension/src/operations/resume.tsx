/** The Resume command, which runs a row's cell in a kernel that may lack the cell's inputs. */

import { Dialog, showDialog } from '@jupyterlab/apputils';
import type { Cell } from '@jupyterlab/cells';
import { NotebookActions, type NotebookPanel } from '@jupyterlab/notebook';
import type { TranslationBundle } from '@jupyterlab/translation';
import * as React from 'react';

import { findCheckpointedCellIndex, revealCell } from '../cells';
import { Paragraph } from '../components/common';
import { type KernelRequest, sendKernelRequest } from '../kernel';
import { showProgress } from '../notifications';
import { findOwnRow, getRestorableRows } from '../rows';
import type { CheckpointRef, IListing, IRow } from '../schema';
import type { ServerClient } from '../server';
import { recoveryStarted, restoreCheckpoints } from './restore';

const MAX_LISTED_VARIABLES = 8;

/** Which cells to run. */
type RunScope = 'cell-only' | 'with-cells-above' | 'after-restore' | 'none';

/** Resume stays visible until the run starts, and a second click must not queue a second run. */
const resumingCells = new WeakSet<Cell>();

/**
 * Run the cell of `notebook` that produced `target`.
 *
 * If the kernel lacks variables that the cell reads, ask whether to restore them, or to run the
 * cells above it first.
 */
export async function resumeCell(
  notebook: NotebookPanel,
  target: CheckpointRef,
  client: ServerClient,
  trans: TranslationBundle
): Promise<void> {
  const { content, context, sessionContext } = notebook;
  const listing = await client.fetchListing(context.localPath);
  const row = findOwnRow(listing, target);
  const cell =
    row && content.widgets[findCheckpointedCellIndex(content, row, listing.autocache) ?? -1];
  if (!row || !cell) {
    throw new Error(
      trans.__(
        'No `%%checkpoint` cell of this notebook produced that checkpoint, so nothing was run.'
      )
    );
  }
  if (resumingCells.has(cell)) {
    return;
  }
  resumingCells.add(cell);
  try {
    const source = cell.model.sharedModel.getSource();
    const listMissing = () => listMissingVariables(notebook, listing, row, source, trans);
    const hasAutosave = getRestorableRows(listing).some(({ kind }) => kind === 'autosave');
    let scope = await promptForRunScope(await listMissing(), hasAutosave, trans);
    if (scope === 'after-restore') {
      await restoreCheckpoints(notebook, null, client, trans);
      scope = await promptForRunScope(await listMissing(), false, trans);
    }
    if (scope === 'cell-only') {
      await sendKernelRequest(sessionContext, { verb: 'load' }, trans);
    }
    const index = content.widgets.indexOf(cell);
    if (scope !== 'none' && index >= 0) {
      recoveryStarted.emit(notebook);
      revealCell(content, row);
      const cells = content.widgets.slice(scope === 'with-cells-above' ? 0 : index, index + 1);
      await NotebookActions.runCells(content, cells, sessionContext);
    }
  } finally {
    resumingCells.delete(cell);
  }
}

/** Return the variables that the cell `source`, which produced `row`, needs and the kernel lacks. */
async function listMissingVariables(
  { sessionContext }: NotebookPanel,
  { store }: IListing,
  row: IRow,
  source: string,
  trans: TranslationBundle
): Promise<string[]> {
  const requests: KernelRequest[] = [
    { verb: 'missing', store, owner: row.notebook, name: row.series }
  ];
  if (/^\s*%%checkpoint.*\{/.test(source)) {
    requests.push({ verb: 'arguments', source });
  }
  const hideProgress = showProgress(trans.__('Waiting for the kernel before resuming…'));
  const replies = await Promise.all(
    requests.map(request => sendKernelRequest(sessionContext, request, trans))
  ).finally(hideProgress);
  const problem = replies.find(reply => reply.problem)?.problem;
  if (problem) {
    throw new Error(problem);
  }
  return [...new Set(replies.flatMap(reply => reply.report))];
}

/**
 * Ask how to provide `missingVariables`, if there are any, and return which cells to run.
 *
 * @param canRestore - Whether to offer, as the default, to restore the autosaved variables.
 */
async function promptForRunScope(
  missingVariables: string[],
  canRestore: boolean,
  trans: TranslationBundle
): Promise<RunScope> {
  if (!missingVariables.length) {
    return 'cell-only';
  }
  const names = missingVariables.slice(0, MAX_LISTED_VARIABLES).map(name => `\`${name}\``);
  if (missingVariables.length > MAX_LISTED_VARIABLES) {
    names.push('…');
  }
  const choices: [RunScope, string][] = [
    ['cell-only', trans.__('Run This Cell Only')],
    ['with-cells-above', trans.__('Run Above and Resume')]
  ];
  if (canRestore) {
    choices.push(['after-restore', trans.__('Restore and Resume')]);
  }
  const buttons = choices.map(([, label], index) =>
    index === choices.length - 1 ? Dialog.okButton({ label }) : Dialog.cancelButton({ label })
  );
  const explanation = canRestore
    ? trans.__(
        'Restoring the autosaved variables gives the cell the inputs that it had. Running the cells above may give it others, such as new random numbers, and it then starts over.'
      )
    : trans.__('Cells above that have a checkpoint are restored from it if nothing has changed.');
  const { button } = await showDialog({
    title: canRestore
      ? trans.__('Restore the variables first?')
      : trans.__('Run the cells above first?'),
    body: (
      <Paragraph className="nbcheckpoint-dialogText">
        {trans.__(
          'The cell reads %1, which this kernel has not defined. %2',
          names.join(', '),
          explanation
        )}
      </Paragraph>
    ),
    buttons: [Dialog.cancelButton(), ...buttons]
  });
  return choices.find(([, label]) => label === button.label)?.[0] ?? 'none';
}
