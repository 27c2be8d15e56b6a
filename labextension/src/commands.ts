/** Registration of the commands that the buttons, the palette and the context menu execute. */

import { InputDialog, Notification } from '@jupyterlab/apputils';
import type { Cell } from '@jupyterlab/cells';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { TranslationBundle } from '@jupyterlab/translation';
import { cleaningIcon, historyIcon } from '@jupyterlab/ui-components';
import type { CommandRegistry } from '@lumino/commands';
import type { ReadonlyPartialJSONObject } from '@lumino/coreutils';

import { getCommandId, type IRowAction, isApplicable } from './actions';
import { addCellMagic, createCellFinder, isCheckpointed } from './cells';
import { AUTOCACHE, AUTOSAVE, CHECKPOINT_CELL, CLEAN, RESTORE_ALL } from './commandIds';
import { requirePythonKernel, sendKernelRequest } from './kernel';
import type { ListingModel } from './model';
import { showError, showSuccess } from './notifications';
import { cleanStore } from './operations/clean';
import { restoreCheckpoints } from './operations/restore';
import { setSwitch } from './operations/switches';
import { getRestorableRows } from './rows';
import type { CheckpointRef, SwitchName } from './schema';

/**
 * Add to `commands` one command for each of `actions`, and the notebook-level commands.
 *
 * The commands act on the active notebook of `model`.
 *
 * @param getPointedCell - Returns the cell on which the context menu was last opened.
 * @returns The IDs of the added commands.
 */
export function registerCommands(
  commands: CommandRegistry,
  actions: IRowAction[],
  model: ListingModel,
  getPointedCell: () => Cell | undefined,
  trans: TranslationBundle
): string[] {
  /** Call `handler` with the active notebook, show any error, and refresh the listing. */
  const runOnActiveNotebook = async (handler: (notebook: NotebookPanel) => Promise<unknown>) => {
    try {
      if (model.notebook) {
        await handler(model.notebook);
      }
    } catch (error) {
      showError(error, trans);
    }
    model.requestRefresh();
  };

  for (const action of actions) {
    commands.addCommand(getCommandId(action), {
      label: action.paletteLabel,
      caption: action.caption,
      isEnabled: () => model.notebook !== null,
      execute: args =>
        runOnActiveNotebook(async notebook => {
          const { owner = '', name = await promptForSeries(action, notebook, model, trans) } =
            args as Partial<CheckpointRef>;
          if (name) {
            await action.execute(notebook, { owner, name });
          }
        })
    });
  }

  commands.addCommand(RESTORE_ALL, {
    label: args => (args.toolbar ? trans.__('Restore All') : trans.__('Restore All Checkpoints')),
    caption: trans.__('Restore All: load the most recently saved variables of this notebook'),
    icon: args => (args.toolbar ? historyIcon : undefined),
    // While the panel is hidden, the listing is not polled and may be stale.
    isEnabled: () =>
      model.isPanelVisible
        ? model.listing !== null && getRestorableRows(model.listing).length > 0
        : model.notebook !== null,
    execute: () =>
      runOnActiveNotebook(notebook => restoreCheckpoints(notebook, null, model.client, trans))
  });

  commands.addCommand(CLEAN, {
    label: args => (args.toolbar ? trans.__('Clean') : trans.__('Clean Checkpoints…')),
    caption: trans.__('Clean: list old versions, and delete them after confirmation'),
    icon: args => (args.toolbar ? cleaningIcon : undefined),
    isEnabled: () => (model.isPanelVisible ? model.listing : model.notebook) !== null,
    execute: () => runOnActiveNotebook(notebook => cleanStore(notebook, model.client, trans))
  });

  // notifyCommandChanged resets the palette's selection, so call it only if isEnabled changed.
  for (const id of [RESTORE_ALL, CLEAN]) {
    let wasEnabled = commands.isEnabled(id);
    model.changed.connect(() => {
      if (wasEnabled !== commands.isEnabled(id)) {
        wasEnabled = !wasEnabled;
        commands.notifyCommandChanged(id);
      }
    });
  }

  /** Return the behavior of the command for the switch `name`, with its two confirmations. */
  const createSwitchOptions = (name: SwitchName, onMessage: string, offMessage: string) => ({
    isEnabled: () => model.notebook !== null,
    execute: (args: ReadonlyPartialJSONObject) =>
      runOnActiveNotebook(async notebook => {
        const { on: requestedState } = args as { on?: boolean };
        const isEnabled = await setSwitch(notebook, name, requestedState, model.client, trans);
        if (!model.isPanelVisible) {
          showSuccess(isEnabled ? onMessage : offMessage, trans);
        }
      })
  });
  commands.addCommand(AUTOSAVE, {
    label: trans.__('Switch Autosave of Variables On or Off'),
    caption: trans.__(
      'Autosave: save all variables after each cell, for Restore All after a crash'
    ),
    ...createSwitchOptions(
      'autosave',
      trans.__('Autosave of variables is on.'),
      trans.__('Autosave of variables is off.')
    )
  });
  commands.addCommand(AUTOCACHE, {
    label: trans.__('Switch Autocache of Slow Cells On or Off'),
    caption: trans.__('Autocache: save slow cells with no magic, so that Run All skips them'),
    ...createSwitchOptions('autocache', trans.__('Autocache is on.'), trans.__('Autocache is off.'))
  });

  /** Return the command's cell if it is an editable code cell without the magic, or else null. */
  const getEligibleCell = (args: ReadonlyPartialJSONObject) => {
    const cell = args.isContextMenu ? getPointedCell() : model.notebook?.content.activeCell;
    const isEligible = cell?.model.type === 'code' && !cell.readOnly && !isCheckpointed(cell.model);
    return isEligible ? cell.model : null;
  };
  commands.addCommand(CHECKPOINT_CELL, {
    label: trans.__('Checkpoint This Cell'),
    caption: trans.__('Save the results of the selected cell each time that it runs'),
    isEnabled: args => getEligibleCell(args) !== null,
    execute: args =>
      runOnActiveNotebook(async ({ content, sessionContext }) => {
        const cell = getEligibleCell(args);
        requirePythonKernel(sessionContext, trans);
        if (cell) {
          addCellMagic(content, cell);
          await sendKernelRequest(sessionContext, { verb: 'load' }, trans);
        }
      })
  });

  return [...actions.map(getCommandId), RESTORE_ALL, CLEAN, AUTOSAVE, AUTOCACHE, CHECKPOINT_CELL];
}

/**
 * Ask the user to select a row that `action` applies to. The active cell's row is preselected.
 *
 * @returns The row's series, or undefined if there is no such row or the user cancels.
 */
async function promptForSeries(
  action: IRowAction,
  { content }: NotebookPanel,
  model: ListingModel,
  trans: TranslationBundle
): Promise<string | undefined> {
  await model.loadListing();
  const rows = model.ownRows.filter(row => isApplicable(action, row));
  if (!rows.length) {
    const message = trans.__(
      '"%1" does not apply to any checkpoint of this notebook.',
      action.label
    );
    Notification.info(message, { autoClose: 5000 });
    return undefined;
  }
  const findCellIndex = createCellFinder(content);
  const activeRowIndex = rows.findIndex(row => findCellIndex(row) === content.activeCellIndex);
  // Number the items, because the default names of unnamed cells may be equal.
  const items = rows.map((row, index) => `${index + 1}. ${row.name}`);
  const { value } = await InputDialog.getItem({
    title: action.caption,
    items,
    current: Math.max(0, activeRowIndex),
    okLabel: action.label
  });
  return rows[items.indexOf(value ?? '')]?.series;
}
