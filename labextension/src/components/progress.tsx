/** Progress bars. */

import * as React from 'react';

import type { IPosition } from '../schema';

/** The `position` of an unfinished run, as text and a bar. `name` is the accessible label. */
export function RunProgress(props: { name: string; position: IPosition; status: string }) {
  const { done, total } = props.position;
  const text = formatPosition(props.position);
  const counts = done !== null && total ? { done: Math.min(done, total), total } : null;
  return (
    <div
      className="nbcheckpoint-progress"
      role="progressbar"
      aria-label={props.name}
      aria-valuetext={text}
      aria-valuenow={counts?.done}
      aria-valuemax={counts?.total}
      data-status={props.status}
    >
      {text}
      <ProgressBar fraction={counts ? counts.done / counts.total : undefined} />
    </div>
  );
}

/** Return the text of `position`, followed by its numbers of calls if it has any. */
function formatPosition({ text, calls, reused = 0 }: IPosition): string {
  if (calls === undefined) {
    return text;
  }
  const finished = `${calls.toLocaleString()} ${calls === 1 ? 'call' : 'calls'} finished`;
  return `${text}, ${finished} (${reused.toLocaleString()} reused)`;
}

/** A bar that is filled to `fraction`, from 0 to 1. Without `fraction`, it is indeterminate. */
export function ProgressBar({ fraction }: { fraction?: number }) {
  const style = fraction === undefined ? {} : { width: `${100 * fraction}%` };
  return (
    <div className="nbcheckpoint-progressTrack">
      <div className="nbcheckpoint-progressFill" style={style} />
    </div>
  );
}
