/** The sidebar's model: the listing of the active notebook's store. */

import type { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { Poll } from '@lumino/polling';
import { Signal } from '@lumino/signaling';

import { findCheckpointedCellIndex, sortByCellIndex } from './cells';
import { getOwnRows } from './rows';
import type { IListing, IRow } from './schema';
import type { ServerClient } from './server';

const MIN_POLL_INTERVAL_MS = 1000;
const MAX_POLL_INTERVAL_MS = 10_000;

/** The listing of the active notebook's store, which is polled while the panel is visible. */
export class ListingModel {
  /** Emitted when the views must render again. */
  readonly changed = new Signal<this, void>(this);
  /** The latest listing, or null before the first response and after a failed request. */
  listing: IListing | null = null;
  /** The error of the latest request, or null if it succeeded. */
  error: Error | null = null;
  /** The number of calls of `requestRefresh`, which also make the expanded rows reload. */
  refreshCount = 0;

  /** Create a model that uses `client` to list the store of the current notebook in `tracker`. */
  constructor(
    readonly client: ServerClient,
    private readonly tracker: INotebookTracker
  ) {
    tracker.currentChanged.connect(() => {
      this.listing = null;
      this.error = null;
      this.changed.emit();
      this.requestRefresh();
    });
  }

  /** The active notebook. */
  get notebook(): NotebookPanel | null {
    return this.tracker.currentWidget;
  }

  /** The active notebook's rows, in cell order. */
  get ownRows(): IRow[] {
    const { listing, notebook } = this;
    return listing && notebook ? sortByCellIndex(getOwnRows(listing), notebook.content) : [];
  }

  /** The rows of the store's other notebooks, sorted by notebook. */
  get otherRows(): IRow[] {
    const rows = this.listing?.rows.filter(row => row.notebook !== this.listing?.notebook) ?? [];
    return rows.sort((left, right) => left.notebook.localeCompare(right.notebook));
  }

  /** Whether the panel is visible. Setting this property starts or stops polling. */
  get isPanelVisible(): boolean {
    return this.isPolling;
  }

  set isPanelVisible(isVisible: boolean) {
    this.isPolling = isVisible;
    void (isVisible ? this.poll.refresh() : this.poll.stop());
    this.changed.emit();
  }

  /** Return whether `row` belongs to the active notebook and has a checkpointed cell in it. */
  hasCheckpointedCell(row: IRow): boolean {
    const { listing, notebook } = this;
    return (
      notebook !== null &&
      row.notebook === listing?.notebook &&
      findCheckpointedCellIndex(notebook.content, row, listing.autocache) !== undefined
    );
  }

  /** Poll immediately if the panel is visible. */
  requestRefresh(): void {
    this.refreshCount++;
    if (this.isPolling) {
      void this.poll.refresh();
    }
  }

  /** Fetch the listing and update `listing` and `error`. Reject if the request fails. */
  async loadListing(): Promise<void> {
    const { notebook } = this;
    if (!notebook) {
      return;
    }
    const requestId = ++this.lastRequestId;
    const path = notebook.context.localPath;
    const result = await this.client.fetchListing(path).catch((error: Error) => error);
    // Discard the result if a later one was applied, or the notebook was switched or renamed.
    const isSameNotebook = notebook === this.notebook && path === notebook.context.localPath;
    if (isSameNotebook && requestId > this.lastAppliedRequestId) {
      this.lastAppliedRequestId = requestId;
      this.listing = result instanceof Error ? null : result;
      this.error = result instanceof Error ? result : null;
      this.changed.emit();
    }
    if (result instanceof Error) {
      throw result;
    }
  }

  /**
   * Load the listing, and set the poll interval to twice the request's duration, within its bounds.
   * Polling a large store or a slow disk then takes about a third of the server's time.
   */
  private async pollListing(): Promise<void> {
    const startTime = performance.now();
    await this.loadListing();
    const elapsedMs = performance.now() - startTime;
    const interval = Math.min(Math.max(MIN_POLL_INTERVAL_MS, 2 * elapsedMs), MAX_POLL_INTERVAL_MS);
    this.poll.frequency = { ...this.poll.frequency, interval };
  }

  private isPolling = false;
  private lastRequestId = 0;
  private lastAppliedRequestId = 0;
  private readonly poll = new Poll({
    auto: false,
    name: 'nbcheckpoint:list',
    factory: () => this.pollListing(),
    frequency: { interval: MIN_POLL_INTERVAL_MS, backoff: true, max: MAX_POLL_INTERVAL_MS },
    standby: 'when-hidden'
  });
}
