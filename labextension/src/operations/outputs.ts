/** Correction of cells whose last messages this page missed, because of a crash or a closed tab. */

import { CodeCell, type CodeCellModel } from '@jupyterlab/cells';
import type { IOutput } from '@jupyterlab/nbformat';
import type { NotebookPanel } from '@jupyterlab/notebook';
import { KernelAPI } from '@jupyterlab/services';
import type { TranslationBundle } from '@jupyterlab/translation';
import { Poll } from '@lumino/polling';

import type { IRunOutcome } from '../schema';
import type { ServerClient } from '../server';

const POLL_INTERVAL_MS = 1500;

/** The metadata of a status line that describes a running cell. */
interface IRunMetadata {
  name: string;
  /** The Unix time at which the cell started. */
  started: number;
  /** Whether the line is to be deleted if the cell succeeds. */
  is_quiet?: boolean;
}

interface IOrphanedCell {
  model: CodeCellModel;
  outputIndex: number;
  run: IRunMetadata;
}

/** Keep the status lines of `notebook` true until it is disposed. No code is run for that. */
export function recoverMissedOutputs(
  notebook: NotebookPanel,
  client: ServerClient,
  trans: TranslationBundle
): void {
  const { context, sessionContext } = notebook;
  const correctCells = async () => {
    for (const cell of findOrphanedCells(notebook)) {
      // Read this first: if the kernel is idle, the outcome that follows is final.
      const isKernelIdle = await isSessionIdle(notebook);
      const outcome = await client.fetchRunOutcome(context.localPath, cell.run);
      const isUnchanged = findRun(cell.model)?.run.started === cell.run.started;
      if (isUnchanged && outcome.status !== 'running' && (outcome.status || isKernelIdle)) {
        showOutcome(cell, outcome, trans);
      }
    }
    if (!findOrphanedCells(notebook).length) {
      void poll.stop();
    }
  };
  const poll: Poll = new Poll({
    auto: false,
    name: 'nbcheckpoint:outputs',
    factory: correctCells,
    frequency: { interval: POLL_INTERVAL_MS, backoff: true }
  });
  const startPolling = () => void poll.start();
  void Promise.all([context.ready, sessionContext.ready]).then(startPolling);
  sessionContext.connectionStatusChanged.connect(startPolling, poll);
  sessionContext.kernelChanged.connect(startPolling, poll);
  notebook.disposed.connect(() => poll.dispose());
}

/** Return whether no cell of `notebook` can be running. A reopened page does not know by itself. */
async function isSessionIdle({ sessionContext }: NotebookPanel): Promise<boolean> {
  const kernel = sessionContext.session?.kernel;
  if (!kernel) {
    return true;
  }
  const model = await KernelAPI.getKernelModel(kernel.id, kernel.serverSettings);
  return model?.execution_state !== 'busy';
}

/** Return the cells of `notebook` that say that they are running, but will get no more output. */
function findOrphanedCells({ content }: NotebookPanel): IOrphanedCell[] {
  return content.widgets.flatMap(cell => {
    const future = cell instanceof CodeCell ? cell.outputArea.future : undefined;
    const model = cell.model as CodeCellModel;
    const isConnected = !!future && !future.isDisposed;
    const found = model.type === 'code' && !isConnected ? findRun(model) : undefined;
    return found ? [{ model, ...found }] : [];
  });
}

function findRun({ outputs }: CodeCellModel): Omit<IOrphanedCell, 'model'> | undefined {
  for (let outputIndex = 0; outputIndex < outputs.length; outputIndex++) {
    const run = outputs.get(outputIndex).metadata.nbcheckpoint as unknown as IRunMetadata | null;
    if (typeof run?.name === 'string' && typeof run.started === 'number') {
      return { outputIndex, run };
    }
  }
  return undefined;
}

/** Replace the status line of `cell` and, if the run is complete, its other outputs. */
function showOutcome(
  { model, outputIndex, run }: IOrphanedCell,
  { status, position, outputs }: IRunOutcome,
  trans: TranslationBundle
): void {
  let message = trans.__('stopped before it saved any new progress');
  if (outputs) {
    message = trans.__('finished while this page was closed; this is its recorded output');
  } else if (position) {
    message = trans.__('%1; run it again to resume at %2', status, position.text);
  } else if (status) {
    message = status;
  }
  const statusLine = createStatusLine(run.name, message);
  if (outputs) {
    model.outputs.fromJSON([
      ...(run.is_quiet ? [] : [statusLine]),
      ...outputs.map(removeDisplayId)
    ]);
  } else {
    model.outputs.set(outputIndex, statusLine);
  }
}

function createStatusLine(name: string, message: string): IOutput {
  const element = document.createElement('div');
  element.style.cssText = 'color: var(--jp-ui-font-color2, #777); font-size: 0.9em';
  element.append(Object.assign(document.createElement('b'), { textContent: name }), `: ${message}`);
  return {
    output_type: 'display_data',
    data: { 'text/plain': `${name}: ${message}`, 'text/html': element.outerHTML },
    metadata: {}
  };
}

/** Return `output` without the field that only the store's format has. */
function removeDisplayId(output: IOutput): IOutput {
  const copy = { ...output };
  delete copy.display_id;
  return copy;
}
