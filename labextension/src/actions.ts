/** Actions on a single row. Each has a command, and a button on the rows that it applies to. */

import type { NotebookPanel } from '@jupyterlab/notebook';
import type { TranslationBundle } from '@jupyterlab/translation';
import {
  clearIcon,
  historyIcon,
  type LabIcon,
  pauseIcon,
  runIcon,
  undoIcon
} from '@jupyterlab/ui-components';

import { findCheckpointedCellIndex } from './cells';
import { adoptIcon, pinIcon, pinnedIcon } from './icons';
import type { ListingModel } from './model';
import { showProgress, showSuccess, showWarning } from './notifications';
import { restoreCheckpoints } from './operations/restore';
import { resumeCell } from './operations/resume';
import { findOwnRow } from './rows';
import type { CheckpointRef, IRow } from './schema';

/** An action on a single row or version, with the properties of its button and its command. */
export interface IRowAction {
  /** The action's name in a row's `verbs` field, and the suffix of its command ID. */
  name: string;
  /** The accessible name of the button. */
  label: string;
  /** The label in the command palette. */
  paletteLabel: string;
  /** The tooltip of the button. */
  caption: string;
  icon: LabIcon;
  /** The part of the row that contains the button. */
  location: 'name' | 'progress' | 'adoption';
  /** The name of the action that this one reverses. Both share a button, which keeps the focus. */
  inverseOf?: string;
  /** Return whether `row` meets a precondition that only the front end can check. */
  isEnabled?(row: IRow): boolean;
  /** Apply the action to `target`, in the store of `notebook`. */
  execute(notebook: NotebookPanel, target: CheckpointRef): Promise<unknown>;
}

/** Return the ID of the command that executes `action`. */
export function getCommandId(action: IRowAction): string {
  return `nbcheckpoint:${action.name}`;
}

/** Return whether `action` currently applies to `row`. */
export function isApplicable(action: IRowAction, row: IRow): boolean {
  return row.verbs.includes(action.name) && (action.isEnabled?.(row) ?? true);
}

/** Create all row actions for `model`, in the order of their buttons. */
export function createRowActions(model: ListingModel, trans: TranslationBundle): IRowAction[] {
  const { client } = model;
  // Show progress, because a remote may take seconds to respond.
  const postAction = <T>(actionName: string, notebook: NotebookPanel, target: CheckpointRef) =>
    client
      .postAction<T>(actionName, notebook.context.localPath, target)
      .finally(showProgress(trans.__('Waiting for the store…'), 1000));

  const createUndoableHandler =
    (actionName: string, inverseName: string, successMessage: string) =>
    async (notebook: NotebookPanel, target: CheckpointRef) => {
      await postAction(actionName, notebook, target);
      // If the panel is visible, the row already shows the change and the inverse button.
      if (!model.isPanelVisible) {
        showSuccess(successMessage, trans, {
          [trans.__('Undo')]: () => postAction(inverseName, notebook, target)
        });
      }
    };

  const adoptCheckpoint = async (notebook: NotebookPanel, target: CheckpointRef) => {
    const [adopted] = await postAction<Pick<IRow, 'kind' | 'series' | 'position'>>(
      'adopt',
      notebook,
      target
    );
    const undoButton = { [trans.__('Undo')]: () => postAction('undo-adopt', notebook, target) };
    if (adopted?.kind === 'step') {
      const stepMessage = trans.__('Adopted. The step reuses these calls after its code changes.');
      showSuccess(stepMessage, trans, undoButton);
      return;
    }
    const listing = await client.fetchListing(notebook.context.localPath);
    // A version ID matches no row, so use the version's series to find its row.
    const rowTarget = findOwnRow(listing, target)
      ? target
      : { ...target, name: adopted?.series ?? '' };
    const row = findOwnRow(listing, rowTarget);
    const hasCell =
      row && findCheckpointedCellIndex(notebook.content, row, listing.autocache) !== undefined;
    const message = adopted?.position
      ? trans.__('Adopted. The next run of the cell resumes from %1.', adopted.position.text)
      : trans.__('Adopted. The next run of the cell reuses this result.');
    const runButton = {
      [trans.__('Run Cell')]: () => resumeCell(notebook, rowTarget, client, trans)
    };
    showSuccess(message, trans, hasCell ? { ...undoButton, ...runButton } : undoButton);
  };

  return [
    {
      name: 'restore',
      label: trans.__('Restore'),
      paletteLabel: trans.__('Restore Checkpoint…'),
      caption: trans.__('Restore: load the saved variables without running the cell'),
      icon: historyIcon,
      location: 'name',
      execute: (notebook, target) => restoreCheckpoints(notebook, target, client, trans)
    },
    {
      name: 'invalidate',
      label: trans.__('Invalidate'),
      paletteLabel: trans.__('Invalidate Checkpoint…'),
      caption: trans.__('Invalidate: stop using this checkpoint, so that its code runs next time'),
      icon: clearIcon,
      location: 'name',
      execute: createUndoableHandler(
        'invalidate',
        'undo',
        trans.__('Invalidated. Its code will run again.')
      )
    },
    {
      name: 'undo',
      label: trans.__('Undo'),
      paletteLabel: trans.__('Undo Invalidation…'),
      caption: trans.__('Undo: make the checkpoint valid again'),
      icon: undoIcon,
      location: 'name',
      inverseOf: 'invalidate',
      execute: (notebook, target) => postAction('undo', notebook, target)
    },
    {
      name: 'pin',
      label: trans.__('Pin'),
      paletteLabel: trans.__('Pin Checkpoint…'),
      caption: trans.__('Pin: exclude the existing versions from cleanup'),
      icon: pinIcon,
      location: 'name',
      execute: createUndoableHandler(
        'pin',
        'unpin',
        trans.__('Pinned. Cleanup will not delete it.')
      )
    },
    {
      name: 'unpin',
      label: trans.__('Unpin'),
      paletteLabel: trans.__('Unpin Checkpoint…'),
      caption: trans.__('Unpin: allow cleanup to delete it once it is superseded'),
      icon: pinnedIcon,
      location: 'name',
      inverseOf: 'pin',
      execute: createUndoableHandler('unpin', 'pin', trans.__('Unpinned.'))
    },
    {
      name: 'adopt',
      label: trans.__('Adopt'),
      paletteLabel: trans.__('Adopt Checkpoint…'),
      caption: trans.__('Adopt: resume from this checkpoint, even if code or inputs changed'),
      icon: adoptIcon,
      location: 'progress',
      execute: adoptCheckpoint
    },
    {
      name: 'undo-adopt',
      label: trans.__('Undo Adoption'),
      paletteLabel: trans.__('Undo Adoption…'),
      caption: trans.__('Undo Adoption: run the cell from the start if code or inputs changed'),
      icon: undoIcon,
      location: 'adoption',
      execute: (notebook, target) => postAction('undo-adopt', notebook, target)
    },
    {
      name: 'pause',
      label: trans.__('Pause'),
      paletteLabel: trans.__('Pause Checkpointed Cell…'),
      caption: trans.__('Pause: save and stop the cell at its next statement or item'),
      icon: pauseIcon,
      location: 'progress',
      execute: async (notebook, target) => {
        const [result] = await postAction<{ obstacle?: string }>('pause', notebook, target);
        if (result?.obstacle) {
          showWarning(trans.__('The cell cannot pause now, as %1.', result.obstacle), trans);
          return;
        }
        // Confirm the request, because the status stays "running" until the cell pauses.
        showSuccess(trans.__('The cell will pause at its next statement or item.'), trans);
      }
    },
    {
      name: 'resume',
      label: trans.__('Resume'),
      paletteLabel: trans.__('Resume Checkpointed Cell…'),
      caption: trans.__('Resume: run the cell from the position where it stopped'),
      icon: runIcon,
      location: 'progress',
      inverseOf: 'pause',
      isEnabled: row => model.hasCheckpointedCell(row),
      execute: (notebook, target) => resumeCell(notebook, target, client, trans)
    }
  ];
}
