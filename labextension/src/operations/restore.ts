/** The Restore and Restore All commands. */

import type { NotebookPanel } from '@jupyterlab/notebook';
import type { TranslationBundle } from '@jupyterlab/translation';
import { Signal } from '@lumino/signaling';

import { type KernelRequest, sendKernelRequest } from '../kernel';
import { showError, showInfo, showProgress, showSuccess } from '../notifications';
import type { CheckpointRef, IListing } from '../schema';
import type { ServerClient } from '../server';

/** Emitted with a notebook when its kernel starts to execute Restore All, or to resume a cell. */
export const recoveryStarted = new Signal<object, NotebookPanel>({});

/**
 * Restore saved variables into the kernel of `notebook`, and show the result or the error.
 *
 * @param target - The checkpoint to restore, or null for all of the notebook's latest checkpoints.
 */
export async function restoreCheckpoints(
  notebook: NotebookPanel,
  target: CheckpointRef | null,
  client: ServerClient,
  trans: TranslationBundle
): Promise<void> {
  let hideProgress = showProgress(trans.__('Waiting for the kernel before restoring…'));
  const onStart = () => {
    hideProgress();
    hideProgress = showProgress(trans.__('Restoring…'));
    if (!target) {
      recoveryStarted.emit(notebook);
    }
  };
  try {
    const listing = await client.fetchListing(notebook.context.localPath);
    const request: KernelRequest = {
      verb: 'restore',
      file: listing.file,
      store: listing.store,
      owner: target?.owner || listing.notebook,
      names: target ? [target.name] : []
    };
    const reply = await sendKernelRequest(notebook.sessionContext, request, trans, onStart);
    if (reply.problem) {
      throw new Error(reply.problem);
    }
    showSuccess(reply.report.join('\n'), trans);
    if (!target) {
      await showSetupCells(notebook, listing, trans);
    }
  } catch (error) {
    showError(error, trans);
  } finally {
    hideProgress();
  }
}

/** Name the cells of `notebook` that define what its restored cells read, and the kernel lacks. */
async function showSetupCells(
  { content, sessionContext }: NotebookPanel,
  { store, notebook: owner }: IListing,
  trans: TranslationBundle
): Promise<void> {
  const sources = content.widgets.map(({ model }) =>
    model.type === 'code' ? model.sharedModel.getSource() : ''
  );
  const request: KernelRequest = { verb: 'setup', store, owner, sources };
  // The restore has succeeded, so a kernel that cannot answer this is no error.
  const reply = await sendKernelRequest(sessionContext, request, trans).catch(() => null);
  if (reply?.report.length) {
    showInfo(trans.__('To continue, run %1.', reply.report.join(', ')), trans);
  }
}
