/** Formatting of sizes, durations, costs and statuses. Rounding matches a cell's status line. */

import { Time } from '@jupyterlab/coreutils';
import type { TranslationBundle } from '@jupyterlab/translation';

import type { IVersion } from './schema';

const SIZE_UNITS = ['B', 'kB', 'MB', 'GB', 'TB'];
const SECONDS_PER_UNIT = { days: 86400, h: 3600, min: 60 };
/** Below this age, show "just now": seconds distract, and the server clock may be ahead. */
const RECENT_THRESHOLD_MS = 60_000;

/** Format `bytes` with a decimal unit, such as "2.5 kB". */
export function formatSize(bytes: number): string {
  const exponent = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), SIZE_UNITS.length - 1);
  return `${(bytes / 1000 ** exponent).toFixed(exponent ? 1 : 0)} ${SIZE_UNITS[exponent]}`;
}

/** Return the translated status of `version`, with a suffix if its signer is not trusted. */
export function formatStatus(version: IVersion, trans: TranslationBundle): string {
  const labels: Record<string, string> = {
    complete: trans.__('complete'),
    running: trans.__('running'),
    paused: trans.__('paused'),
    failed: trans.__('failed'),
    interrupted: trans.__('interrupted'),
    invalidated: trans.__('invalidated'),
    damaged: trans.__('damaged')
  };
  const label = labels[version.status] ?? version.status;
  return version.trusted ? label : trans.__('%1, not trusted', label);
}

/** Return one string for each known property of `version`: pin, age, size, counts and savings. */
export function formatMetadata(version: IVersion, trans: TranslationBundle): string[] {
  if (version.kind === 'start') {
    return [trans.__('nothing saved yet')];
  }
  if (!version.created) {
    return [];
  }
  const isRecent = Date.now() - Date.parse(version.created) < RECENT_THRESHOLD_MS;
  const { calls, dollars, kind, pinned, seconds, variables } = version;
  const duration = formatDuration(seconds);
  const savings = dollars
    ? trans.__('saves %1 and %2', duration, formatCost(dollars))
    : trans.__('saves %1', duration);
  return [
    pinned && trans.__('pinned'),
    isRecent ? trans.__('just now') : Time.formatHuman(version.created, 'narrow'),
    formatSize(version.bytes),
    calls !== undefined && trans._n('%2 call', '%2 calls', calls, calls.toLocaleString()),
    kind === 'autosave' && trans._n('%1 variable', '%1 variables', variables.length),
    ['cell', 'snapshot', 'step'].includes(kind) && savings
  ].filter(field => field !== false);
}

/** Format `seconds` in the largest unit that gives a value of at least 2. */
function formatDuration(seconds: number): string {
  for (const [unit, unitSeconds] of Object.entries(SECONDS_PER_UNIT)) {
    if (seconds >= 2 * unitSeconds) {
      return `${(seconds / unitSeconds).toFixed(0)} ${unit}`;
    }
  }
  return `${seconds.toFixed(seconds < 1 ? 2 : seconds < 10 ? 1 : 0)} s`;
}

/** Format `dollars` as currency. Below one cent, as for an API call, keep 2 significant digits. */
function formatCost(dollars: number): string {
  const precision = Math.abs(dollars) < 0.01 ? { maximumSignificantDigits: 2 } : {};
  return dollars.toLocaleString('en-US', { style: 'currency', currency: 'USD', ...precision });
}
