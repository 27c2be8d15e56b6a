/** Notifications and dialogs for progress, success, warnings and errors. */

import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import type { TranslationBundle } from '@jupyterlab/translation';
import * as React from 'react';

import { Paragraph } from './components/common';

/** JupyterLab truncates a notification's message to this many characters. */
const MAX_MESSAGE_LENGTH = 140;
/** JupyterLab never removes a notification from the screen if it is dismissed sooner than this. */
const MIN_DISMISS_DELAY_MS = 500;
const MAX_WARNING_NOTIFICATIONS = 4;
/** The length of the end of a long message that is kept, because it has the remedy. */
const KEPT_SUFFIX_LENGTH = 60;

/** The latest notification for each warning message. */
const warningNotifications = new Map<string, { id: string; timestamp: number }>();

/** Show `message` as a progress notification after `delayMs`. Return a function that hides it. */
export function showProgress(message: string, delayMs = 300): () => void {
  let id: string | undefined;
  const timer = setTimeout(() => {
    id = Notification.emit(message, 'in-progress', { autoClose: false });
  }, delayMs);
  return () => {
    clearTimeout(timer);
    setTimeout(() => id && Notification.dismiss(id), MIN_DISMISS_DELAY_MS);
  };
}

/**
 * Show `messages` as warnings, in at most `MAX_WARNING_NOTIFICATIONS` notifications.
 *
 * A combined notification is truncated, so only the messages beyond the limit are combined.
 */
export function showWarnings(messages: string[], trans: TranslationBundle): void {
  const separate = messages.slice(0, MAX_WARNING_NOTIFICATIONS - 1);
  const combined = messages.slice(separate.length).join('\n');
  [...separate, combined].filter(Boolean).forEach(message => showWarning(message, trans));
}

/** Show `message` as a warning until the user closes it. An identical warning replaces it. */
export function showWarning(message: string, trans: TranslationBundle): void {
  const text = message.replace(/^(nbcheckpoint: )?the /, 'The ');
  const previous = warningNotifications.get(text);
  const timestamp = performance.now();
  if (previous) {
    if (timestamp - previous.timestamp < MIN_DISMISS_DELAY_MS) {
      return;
    }
    Notification.dismiss(previous.id);
  }
  const actions = createDetailsActions(text, trans);
  const id = Notification.warning(abbreviateMessage(text), { autoClose: false, actions });
  warningNotifications.set(text, { id, timestamp });
}

/** Show `message` as a success notification, with a button for each label in `handlers`. */
export function showSuccess(
  message: string,
  trans: TranslationBundle,
  handlers: Record<string, () => Promise<unknown>> = {}
): void {
  const handlerActions = Object.entries(handlers).map(([label, handler]) => ({
    label,
    callback: () => void handler().catch(error => showError(error, trans))
  }));
  const actions = [...handlerActions, ...createDetailsActions(message, trans)];
  Notification.success(abbreviateMessage(message), {
    autoClose: actions.length ? 15_000 : 5000,
    actions
  });
}

/** Show `message` until the user closes it. */
export function showInfo(message: string, trans: TranslationBundle): void {
  const actions = createDetailsActions(message, trans);
  Notification.info(abbreviateMessage(message), { autoClose: false, actions });
}

/** Show the message of `error` in a dialog, because a notification would truncate the remedy. */
export function showError(error: unknown, trans: TranslationBundle): void {
  showMessageDialog(error instanceof Error ? error.message : String(error), trans);
}

/** Return `message` as plain text that fits a notification. A long one loses its middle. */
function abbreviateMessage(message: string): string {
  const text = removeCodeSpans(message);
  if (text.length <= MAX_MESSAGE_LENGTH) {
    return text;
  }
  const prefix = text.slice(0, MAX_MESSAGE_LENGTH - KEPT_SUFFIX_LENGTH - 3).replace(/\s\S*$/, '');
  return `${prefix} … ${text.slice(-KEPT_SUFFIX_LENGTH).replace(/^\S*\s/, '')}`;
}

function removeCodeSpans(message: string): string {
  return message.replace(/`([^`]+)`/g, '$1');
}

/** Return a Details action if a notification truncates `message`, and no actions otherwise. */
function createDetailsActions(message: string, trans: TranslationBundle): Notification.IAction[] {
  const action = { label: trans.__('Details'), callback: () => showMessageDialog(message, trans) };
  return removeCodeSpans(message).length > MAX_MESSAGE_LENGTH ? [action] : [];
}

function showMessageDialog(message: string, trans: TranslationBundle): void {
  void showDialog({
    title: trans.__('Cell Checkpoints'),
    body: <Paragraph className="nbcheckpoint-dialogText">{message}</Paragraph>,
    buttons: [Dialog.okButton()]
  });
}
