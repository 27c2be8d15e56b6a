/** The JupyterLab plugin: registers the panel, the commands and each notebook's listeners. */

import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin
} from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { INotebookTracker, type NotebookPanel } from '@jupyterlab/notebook';
import { ITranslator, nullTranslator, type TranslationBundle } from '@jupyterlab/translation';

import { createRowActions } from './actions';
import { CHECKPOINT_CELL, SHOW_PANEL } from './commandIds';
import { registerCommands } from './commands';
import { CheckpointsPanel } from './components/panel';
import { sendKernelRequest } from './kernel';
import { ListingModel } from './model';
import { showWarning } from './notifications';
import { recoverMissedOutputs } from './operations/outputs';
import { deleteEmptiedStatusLines } from './operations/quiet';
import { RecoveryPrompt } from './operations/recovery';
import { applySwitchesInNewKernels, kernelSaveStateChanged } from './operations/switches';
import { OutdatedTracker } from './outdated';
import { ServerClient } from './server';

function activatePlugin(
  app: JupyterFrontEnd,
  tracker: INotebookTracker,
  translator: ITranslator | null,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null
): void {
  translator ??= nullTranslator;
  const { commands } = app;
  const trans = translator.load('nbcheckpoint');
  const client = new ServerClient(app.serviceManager.serverSettings, trans, message =>
    showWarning(message, trans)
  );
  const model = new ListingModel(client, tracker);
  const actions = createRowActions(model, trans);
  const getPointedCell = () => {
    const node = app.contextMenuHitTest(element => element.classList.contains('jp-Cell'));
    return model.notebook?.content.widgets.find(cell => cell.node === node);
  };
  const commandIds = registerCommands(commands, actions, model, getPointedCell, trans);

  const outdatedTracker = new OutdatedTracker(model, trans);
  const panel = new CheckpointsPanel(
    { actions, commands, model, outdatedTracker, trans },
    { translator }
  );
  app.shell.add(panel, 'left', { rank: 250, type: 'Cell Checkpoints' });
  restorer?.add(panel, panel.id);
  commands.addCommand(SHOW_PANEL, {
    label: trans.__('Show Cell Checkpoints'),
    execute: () => {
      app.shell.activateById(panel.id);
      panel.requestFocus();
    }
  });

  for (const command of [SHOW_PANEL, ...commandIds]) {
    palette?.addItem({ command, category: trans.__('Cell Checkpoints') });
  }
  app.contextMenu.addItem({
    command: CHECKPOINT_CELL,
    args: { isContextMenu: true },
    selector: '.jp-Notebook .jp-CodeCell',
    rank: 12
  });

  deleteEmptiedStatusLines();
  tracker.activeCellChanged.connect(() => model.changed.emit());
  kernelSaveStateChanged.connect(() => model.changed.emit());
  // Several views of a notebook share one context, and only one of them has the listeners.
  const connectedContexts = new WeakSet<NotebookPanel['context']>();
  const connectNotebook = (notebook: NotebookPanel) => {
    const { context } = notebook;
    if (connectedContexts.has(context)) {
      return;
    }
    connectedContexts.add(context);
    notebook.disposed.connect(() => {
      connectedContexts.delete(context);
      const otherView = tracker.find(view => view.context === context && !view.isDisposed);
      if (otherView) {
        connectNotebook(otherView);
      }
    });
    new RecoveryPrompt(notebook, client, trans);
    applySwitchesInNewKernels(notebook, client, trans);
    recoverMissedOutputs(notebook, client, trans);
    context.pathChanged.connect(() => {
      model.requestRefresh();
      // Ignore errors: the kernel may lack nbcheckpoint, and each restore sends the path again.
      sendPathToKernel(notebook, client, trans).catch(() => undefined);
    }, notebook);
  };
  tracker.forEach(connectNotebook);
  tracker.widgetAdded.connect((_, notebook) => connectNotebook(notebook));
}

/** Send a renamed notebook's path to its kernel. Jupyter passes the path only at kernel startup. */
async function sendPathToKernel(
  { context, sessionContext }: NotebookPanel,
  client: ServerClient,
  trans: TranslationBundle
): Promise<void> {
  if (sessionContext.session?.kernel) {
    const { file } = await client.fetchListing(context.localPath);
    await sendKernelRequest(sessionContext, { verb: 'move', file }, trans);
  }
}

/** The Cell Checkpoints sidebar. */
const plugin: JupyterFrontEndPlugin<void> = {
  id: 'nbcheckpoint:sidebar',
  description: 'Lists, restores, pauses and resumes the checkpoints of notebook cells.',
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ITranslator, ICommandPalette, ILayoutRestorer],
  activate: activatePlugin
};

export default plugin;
