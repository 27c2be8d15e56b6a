/** The bar below the toolbar. */

import type { TranslationBundle } from '@jupyterlab/translation';
import * as React from 'react';

import { AUTOCACHE, AUTOSAVE } from '../commandIds';
import { formatSize } from '../format';
import { getKernelSaveState } from '../operations/switches';
import type { IListing } from '../schema';
import { Paragraph } from './common';
import type { ISidebarContext } from './context';
import { ProgressBar } from './progress';

/** The switches and the store's size meter, for the listing of `model`. */
export function StoreBar({ commands, model: { listing }, trans }: ISidebarContext) {
  // JupyterLab's Switch cannot be disabled, and toggles before the server confirms.
  const renderSwitch = (commandId: string, label: string, isEnabled = false) => (
    <button
      className="jp-switch"
      role="switch"
      aria-checked={isEnabled}
      disabled={!listing}
      title={commands.caption(commandId)}
      onClick={() => void commands.execute(commandId, { on: !isEnabled })}
    >
      <span className="jp-switch-label">{label}</span>
      <span className="jp-switch-track" />
    </button>
  );
  return (
    <>
      {renderSwitch(AUTOSAVE, trans.__('Autosave'), listing?.autosave)}
      {renderSwitch(AUTOCACHE, trans.__('Autocache'), listing?.autocache)}
      {listing && <SizeMeter listing={listing} trans={trans} />}
    </>
  );
}

/** A notice while the autosave switch is on, but the kernel is not saving. */
export function AutosaveNotice({ model, trans }: ISidebarContext) {
  const state = model.notebook && model.listing?.autosave && getKernelSaveState(model.notebook);
  if (!state || state.kind === 'saving') {
    return null;
  }
  // A kernel with queued cells saves after each of them, long before it answers the sidebar.
  const hasSavedSince = (time: number) =>
    model.ownRows.some(row => row.kind === 'autosave' && Date.parse(row.created ?? '') >= time);
  if (state.kind === 'waiting' && hasSavedSince(state.since)) {
    return null;
  }
  return (
    <Paragraph className="nbcheckpoint-message nbcheckpoint-warning">
      {state.kind === 'waiting'
        ? trans.__('Autosave has not started yet. It starts when the running cell ends.')
        : trans.__('The kernel is not autosaving. %1', state.reason)}
    </Paragraph>
  );
}

function SizeMeter({ listing, trans }: { listing: IListing; trans: TranslationBundle }) {
  const { bytes, limit, store } = listing;
  const text = trans.__('%1 of %2', formatSize(bytes), formatSize(limit));
  return (
    <div
      className="nbcheckpoint-sizeMeter"
      role="meter"
      aria-label={trans.__('Size of the store')}
      aria-valuetext={text}
      aria-valuenow={Math.min(bytes, limit)}
      aria-valuemax={limit}
      data-over-limit={bytes > limit}
      title={trans.__('%1\nOld versions are deleted when the size exceeds max_size.', store)}
    >
      {text}
      <ProgressBar fraction={bytes > limit ? 1 : bytes / (limit || 1)} />
    </div>
  );
}
