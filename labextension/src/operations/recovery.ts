/** The notification that offers Restore All after a kernel dies, restarts or is replaced. */

import { Dialog, Notification } from '@jupyterlab/apputils';
import type { ICellModel } from '@jupyterlab/cells';
import { PathExt } from '@jupyterlab/coreutils';
import { NotebookActions, type NotebookPanel } from '@jupyterlab/notebook';
import type { TranslationBundle } from '@jupyterlab/translation';
import { Signal } from '@lumino/signaling';

import { hasCode, isCheckpointed } from '../cells';
import { getLanguageError } from '../kernel';
import { getRestorableRows } from '../rows';
import type { ServerClient } from '../server';
import { recoveryStarted, restoreCheckpoints } from './restore';

const BELOW_NOTIFICATIONS_CLASS = 'nbcheckpoint-mod-belowNotifications';

/** The controller of one notebook's Restore All notification. */
export class RecoveryPrompt {
  /** Listen to the kernel and the cell executions of `notebook` until it is disposed. */
  constructor(
    private readonly notebook: NotebookPanel,
    private readonly client: ServerClient,
    private readonly trans: TranslationBundle
  ) {
    const session = notebook.sessionContext;
    // After `kill -9` the kernel keeps its ID, and only `autorestarting` indicates the crash.
    session.statusChanged.connect((_, status) => {
      if (status === 'autorestarting') {
        this.hasKernelDied = true;
        this.moveCrashDialogBelowNotifications();
        void this.showNotification();
      } else if (status === 'restarting') {
        void this.showNotification();
      } else if (status === 'idle') {
        this.hasKernelDied = false;
      }
    }, this);
    let hadKernel = false;
    session.kernelChanged.connect((_, { oldValue, newValue }) => {
      hadKernel ||= oldValue !== null;
      if (hadKernel && newValue) {
        void this.showNotification();
      }
    }, this);
    NotebookActions.executionScheduled.connect((_, { notebook: content, cell }) => {
      if (content.model === notebook.model) {
        this.hasRunAllCells ||=
          this.unexecutedCells.delete(cell.model) && !this.unexecutedCells.size;
        this.hasRunCheckpointedCell ||= isCheckpointed(cell.model);
        if (this.isRecoveringByExecution) {
          this.dismissNotification();
        }
      }
    }, this);
    recoveryStarted.connect((_, { context }) => {
      if (context === notebook.context) {
        this.dismissNotification();
      }
    }, this);
    notebook.disposed.connect(() => {
      this.dismissNotification();
      Signal.clearData(this);
    });
  }

  /** Show the notification if the store has anything to restore, replacing an earlier one. */
  private async showNotification(): Promise<void> {
    const { notebook, client, trans, hasKernelDied } = this;
    this.dismissNotification();
    const generation = this.generation;
    this.unexecutedCells = new Set(
      notebook.content.widgets.map(({ model }) => model).filter(hasCode)
    );
    this.hasRunAllCells = false;
    this.hasRunCheckpointedCell = false;
    this.hasAutosave = true; // Assumed until the listing arrives.
    // If the request fails, show no notification. The panel displays the error.
    const listing = await client.fetchListing(notebook.context.localPath).catch(() => null);
    if (generation !== this.generation) {
      return;
    }
    const rows = listing ? getRestorableRows(listing) : [];
    const rowCount = rows.length;
    const unfinishedCount = rows.filter(row => row.position).length;
    this.hasAutosave = !!listing?.autosave && rows.some(row => row.kind === 'autosave');
    if (
      !rowCount ||
      this.isRecoveringByExecution ||
      getLanguageError(notebook.sessionContext, trans)
    ) {
      return;
    }
    const name = PathExt.basename(notebook.context.localPath);
    const lines = [
      hasKernelDied
        ? trans.__('The kernel of %1 died.', name)
        : trans.__('%1 has a new kernel.', name),
      this.hasAutosave
        ? trans.__('Its variables were autosaved.')
        : trans._n('%1 checkpoint can be restored.', '%1 checkpoints can be restored.', rowCount)
    ];
    if (unfinishedCount) {
      lines.push(trans._n('%1 run is unfinished.', '%1 runs are unfinished.', unfinishedCount));
    }
    const callback = () => {
      this.crashDialog?.reject();
      void restoreCheckpoints(notebook, null, client, trans);
    };
    this.notificationId = Notification.info(lines.join('\n'), {
      autoClose: false,
      actions: [{ label: trans.__('Restore All'), displayType: 'accent', callback }]
    });
  }

  /** Whether the user has run all cells or, without an autosave, a checkpointed cell. */
  private get isRecoveringByExecution(): boolean {
    return this.hasRunAllCells || (this.hasRunCheckpointedCell && !this.hasAutosave);
  }

  /** Dismiss the notification, and cancel one that is waiting for its listing. */
  private dismissNotification(): void {
    this.generation++;
    if (this.notificationId) {
      Notification.dismiss(this.notificationId);
      this.notificationId = undefined;
    }
  }

  /** Lower the modal "Kernel Restarting" dialog, which would block clicks on Restore All. */
  private moveCrashDialogBelowNotifications(): void {
    const dialog = Dialog.tracker.filter(() => true).at(-1);
    if (dialog && !this.crashDialog) {
      this.crashDialog = dialog;
      dialog.addClass(BELOW_NOTIFICATIONS_CLASS);
      dialog.disposed.connect(() => (this.crashDialog = undefined));
    }
  }

  private hasKernelDied = false;
  private hasAutosave = false;
  private unexecutedCells = new Set<ICellModel>();
  private hasRunAllCells = false;
  private hasRunCheckpointedCell = false;
  private generation = 0;
  private notificationId?: string;
  private crashDialog?: Dialog<unknown>;
}
