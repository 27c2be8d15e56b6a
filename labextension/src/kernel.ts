/** The client for `nbcheckpoint.notebook.frontend`, which runs in a notebook's kernel. */

import type { ISessionContext } from '@jupyterlab/apputils';
import type { Kernel } from '@jupyterlab/services';
import type { TranslationBundle } from '@jupyterlab/translation';
import { Signal } from '@lumino/signaling';

import { showWarnings } from './notifications';

/** A request to the kernel. `verb` selects the handler, and the other fields are its arguments. */
export type KernelRequest =
  | { verb: 'load' }
  | { verb: 'autosave' | 'move'; file: string }
  | { verb: 'arguments'; source: string }
  | { verb: 'explain'; sources: Record<string, string> }
  | { verb: 'setup'; store: string; owner: string; sources: string[] }
  | { verb: 'missing'; store: string; owner: string; name: string }
  | { verb: 'restore'; file: string; store: string; owner: string; names: string[] };

/** The kernel's reply to a `KernelRequest`. */
export interface IKernelReply {
  /** The handler's result: lines of text or names, depending on the request. */
  report: string[];
  /** The error message, or an empty string if the request succeeded. */
  problem: string;
  /** Warnings, such as for variables that were not restored. Earlier releases omit this field. */
  warnings?: string[];
}

/** Emitted with each request that a kernel has executed. */
export const requestCompleted = new Signal<object, KernelRequest>({});

/** The kernel died, restarted or shut down before it replied. */
export class KernelStoppedError extends Error {}

type ExpressionResult =
  | { status: 'ok'; data: { 'application/json': IKernelReply } }
  | { status: 'error'; ename: string; evalue: string };

/** Return an error if the kernel of `session` is not a Python kernel, and null otherwise. */
export function getLanguageError(session: ISessionContext, trans: TranslationBundle): Error | null {
  const kernelName = session.session?.kernel?.name ?? '';
  const language = session.specsManager.specs?.kernelspecs[kernelName]?.language ?? 'python';
  if (language.toLowerCase().startsWith('python')) {
    return null;
  }
  return new Error(
    trans.__(
      'Checkpoints need a Python kernel, and this one runs %1. Select another under Kernel > Change Kernel.',
      language
    )
  );
}

/** Throw an error if the kernel of `session` is not a Python kernel. */
export function requirePythonKernel(session: ISessionContext, trans: TranslationBundle): void {
  const error = getLanguageError(session, trans);
  if (error) {
    throw error;
  }
}

/**
 * Send `request` to the kernel of `session`, show the reply's warnings, and return the reply.
 *
 * If the session has no kernel, start one. A busy kernel queues the request.
 *
 * @param onStart - Called when the kernel takes the request from its queue.
 * @throws KernelStoppedError if the kernel stops before it replies.
 */
export async function sendKernelRequest(
  session: ISessionContext,
  request: KernelRequest,
  trans: TranslationBundle,
  onStart?: () => void
): Promise<IKernelReply> {
  return sendRequestNow(await ensurePythonKernel(session, trans), request, trans, onStart);
}

/** Do what `sendKernelRequest` does, but queue `request` in `kernel` before returning. */
export async function sendRequestNow(
  kernel: Kernel.IKernelConnection,
  request: KernelRequest,
  trans: TranslationBundle,
  onStart?: () => void
): Promise<IKernelReply> {
  // A JSON string is also a Python string literal, so the request cannot inject code.
  const literal = JSON.stringify(JSON.stringify(request));
  const expression = `__import__('nbcheckpoint.notebook.frontend', fromlist=['answer']).answer(${literal})`;
  for (;;) {
    const future = kernel.requestExecute({
      code: '',
      silent: true,
      stop_on_error: false,
      user_expressions: { answer: expression }
    });
    future.onIOPub = () => {
      future.onIOPub = () => undefined;
      onStart?.();
    };
    const { content } = await future.done.catch(() => {
      throw new KernelStoppedError(
        trans.__('The kernel stopped before it completed the request. Try again.')
      );
    });
    if (content.status === 'ok') {
      requestCompleted.emit(request);
      return handleResult(content.user_expressions.answer as unknown as ExpressionResult, trans);
    }
    if (content.status === 'error' && content.ename) {
      return handleResult(content, trans);
    }
    // The kernel aborted the request because it was queued behind a cell that failed. Retry.
  }
}

/** Return the Python kernel of `session`. If the session has no kernel, start one first. */
async function ensurePythonKernel(
  session: ISessionContext,
  trans: TranslationBundle
): Promise<Kernel.IKernelConnection> {
  await session.ready;
  if (!session.session?.kernel) {
    session.kernelPreference = { ...session.kernelPreference, shouldStart: true };
    await session.startKernel();
  }
  const kernel = session.session?.kernel;
  if (!kernel) {
    throw new Error(
      trans.__('The notebook has no kernel. Select one under Kernel > Change Kernel.')
    );
  }
  requirePythonKernel(session, trans);
  return kernel;
}

/** Return the reply in `result` and show its warnings, or throw if the expression raised. */
function handleResult(result: ExpressionResult, trans: TranslationBundle): IKernelReply {
  if (result.status === 'ok') {
    const reply = result.data['application/json'];
    showWarnings(reply.warnings ?? [], trans);
    return reply;
  }
  throw new Error(
    result.evalue.startsWith("No module named 'nbcheckpoint")
      ? trans.__(
          "nbcheckpoint is not installed in this kernel's environment. Install it there too."
        )
      : trans.__('The kernel raised %1: %2', result.ename, result.evalue)
  );
}
