/** Switching autosave and autocache. The store holds the switches, and kernels read them. */

import { PathExt } from '@jupyterlab/coreutils';
import { NotebookActions, type NotebookPanel } from '@jupyterlab/notebook';
import type { TranslationBundle } from '@jupyterlab/translation';
import { Signal } from '@lumino/signaling';

import {
  getLanguageError,
  KernelStoppedError,
  requirePythonKernel,
  sendRequestNow
} from '../kernel';
import { showWarning } from '../notifications';
import { type ISwitchStates, SWITCH_NAMES, type SwitchName } from '../schema';
import { BadRequestError, type ServerClient } from '../server';

/** What a kernel has said about autosave. */
export type KernelSaveState =
  { kind: 'saving' } | { kind: 'waiting'; since: number } | { kind: 'not-saving'; reason: string };

/** Emitted when the result of `getKernelSaveState` may have changed. */
export const kernelSaveStateChanged = new Signal<object, void>({});

const saveStates = new WeakMap<NotebookPanel['context'], KernelSaveState>();

/** Return what the kernel of `notebook` has said about autosave, or undefined if it has none. */
export function getKernelSaveState(notebook: NotebookPanel): KernelSaveState | undefined {
  return notebook.sessionContext.session?.kernel ? saveStates.get(notebook.context) : undefined;
}

/**
 * Turn the switch `name` on or off for `notebook`, without waiting for its kernel.
 *
 * @param requestedState - Whether to turn it on. If undefined, toggle it.
 * @returns Whether it is now on.
 */
export async function setSwitch(
  notebook: NotebookPanel,
  name: SwitchName,
  requestedState: boolean | undefined,
  client: ServerClient,
  trans: TranslationBundle
): Promise<boolean> {
  const path = notebook.context.localPath;
  const isEnabled = requestedState ?? !(await client.fetchSwitchStates(path))[name];
  if (isEnabled) {
    requirePythonKernel(notebook.sessionContext, trans);
  }
  void notifyKernel(notebook, await client.setSwitchState(path, name, isEnabled), trans);
  return isEnabled;
}

/** Make each kernel of `notebook` follow the switches, from its first cell on. */
export function applySwitchesInNewKernels(
  notebook: NotebookPanel,
  client: ServerClient,
  trans: TranslationBundle
): void {
  const session = notebook.sessionContext;
  let isKernelNotified = false;
  const startIfEnabled = async () => {
    const state = await client.fetchSwitchStates(notebook.context.localPath).catch(error => {
      // Warn about invalid settings now, because the user may not open the panel before a crash.
      // Other errors are not specific to this notebook.
      if (error instanceof BadRequestError) {
        showWarning(trans.__('Checkpoints and autosave cannot be used: %1', error.message), trans);
      }
    });
    if (state && SWITCH_NAMES.some(name => state[name]) && !notebook.isDisposed) {
      await notifyKernel(notebook, state, trans);
    }
  };
  const startIfConnected = () => {
    if (session.session?.kernel?.connectionStatus === 'connected') {
      void startIfEnabled();
    }
  };
  // Each new kernel has a new connection, including one that replaces a crashed kernel.
  session.connectionStatusChanged.connect((_, status) => {
    if (status === 'connected') {
      void startIfEnabled();
    } else {
      isKernelNotified = false;
    }
  }, notebook);
  session.kernelChanged.connect(() => {
    isKernelNotified = false;
    startIfConnected(); // A new session's kernel may connect before the context listens to it.
  }, notebook);
  session.statusChanged.connect((_, status) => {
    isKernelNotified &&= !status.endsWith('restarting');
  }, notebook);
  // A later request would wait behind all queued cells, so this one must precede the first cell.
  NotebookActions.executionScheduled.connect((_, { notebook: content }) => {
    const kernel = session.session?.kernel;
    if (content.model === notebook.model && kernel && !isKernelNotified) {
      isKernelNotified = true;
      if (!getLanguageError(session, trans)) {
        // `startIfEnabled` reports a failure, if it matters.
        sendRequestNow(kernel, { verb: 'autosave', file: '' }, trans).catch(() => undefined);
      }
    }
  }, notebook);
  startIfConnected();
}

/** Ask the notebook's kernel to read the switches. Warn if one is on but inactive. */
async function notifyKernel(
  { context, sessionContext }: NotebookPanel,
  states: ISwitchStates,
  trans: TranslationBundle
): Promise<void> {
  const kernel = sessionContext.session?.kernel;
  if (!kernel) {
    return;
  }
  const setState = (state: KernelSaveState) => {
    saveStates.set(context, state);
    kernelSaveStateChanged.emit();
  };
  setState({ kind: 'waiting', since: Date.now() });
  let activeNames: string[] = [];
  let reason: string;
  try {
    requirePythonKernel(sessionContext, trans);
    const reply = await sendRequestNow(kernel, { verb: 'autosave', file: states.file }, trans);
    activeNames = reply.report;
    reason =
      reply.problem ||
      trans.__(
        "The kernel has NBCHECKPOINT_DISABLE set, or its NBCHECKPOINT_DIR differs from the server's."
      );
  } catch (error) {
    // If the kernel stopped, its replacement receives the request when it connects.
    if (error instanceof KernelStoppedError) {
      return;
    }
    reason = (error as Error).message;
  }
  const filename = PathExt.basename(context.localPath);
  if (activeNames.includes('autosave')) {
    setState({ kind: 'saving' });
  } else if (states.autosave) {
    setState({ kind: 'not-saving', reason });
    showWarning(trans.__('The variables of %1 are not autosaved. %2', filename, reason), trans);
  }
  if (states.autocache && !activeNames.includes('autocache')) {
    showWarning(trans.__('The slow cells of %1 are not cached. %2', filename, reason), trans);
  }
}
