/** Finds the rows whose code or inputs have changed, by asking the kernel while it is idle. */

import type { Cell } from '@jupyterlab/cells';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { TranslationBundle } from '@jupyterlab/translation';
import { Debouncer } from '@lumino/polling';

import { createCellFinder } from './cells';
import { getLanguageError, requestCompleted, sendRequestNow } from './kernel';
import type { ListingModel } from './model';
import type { IRow } from './schema';

/** The pause after a change, and between two requests, in which the user's cells go first. */
const REQUEST_DELAY_MS = 300;
/** After this many requests that answer no row, wait for the next change. */
const MAX_TIMEOUT_COUNT = 20;

/** The fields of `%checkpoints explain --json` that the sidebar uses. */
interface IExplanation {
  series: string;
  /** The reason why the row is outdated, or an empty string. */
  outdated: string;
}

/** The rows that the kernel has yet to explain for one state of the notebook. */
interface IQuery {
  /** Identifies the state: the executions, rows and sources. */
  signature: string;
  /** The source of each row's cell, by series. */
  sources: Map<string, string>;
  timeoutCount: number;
}

/**
 * The outdated rows of the active notebook, and the markers on their cells, while the panel shows.
 *
 * A request counts as activity of the kernel, so one is sent only after something has changed.
 */
export class OutdatedTracker {
  /** Follow the active notebook and the listing of `model`. */
  constructor(
    private readonly model: ListingModel,
    private readonly trans: TranslationBundle
  ) {
    model.changed.connect(() => this.handleModelChange());
    requestCompleted.connect((_, { verb }) => {
      if (verb === 'restore') {
        this.recordChange();
      }
    });
    // The user may have edited a file or a module in another application.
    window.addEventListener('focus', () => this.recordChange());
  }

  /** Return why `row` is outdated, or an empty string. */
  getReason(row: IRow): string {
    const entry = row.notebook === this.model.listing?.notebook && this.reasons.get(row.series);
    return entry && entry.rowId === row.id && canBeOutdated(row) ? entry.text : '';
  }

  private handleModelChange(): void {
    const notebook = this.model.isPanelVisible ? this.model.notebook : null;
    if (notebook !== this.notebook) {
      this.followNotebook(notebook);
    }
    this.updateMarkers();
    if (this.notebook && this.model.listing) {
      this.updateQuery(this.notebook);
    }
  }

  private followNotebook(notebook: NotebookPanel | null): void {
    this.disconnectNotebook();
    this.notebook = notebook;
    this.discardReasons();
    this.isKernelNew = false;
    const session = notebook?.sessionContext;
    const handleMessage = (_: unknown, { header }: { header: { msg_type: string } }) => {
      // A silent request, such as that of another tab's sidebar, sends no such message.
      if (header.msg_type === 'execute_input') {
        this.isKernelNew = false;
        this.recordChange();
      }
    };
    const handleNewKernel = () => {
      this.isKernelNew = true;
      this.discardReasons();
      this.model.changed.emit();
    };
    const handleStatus = (_: unknown, status: string) => {
      if (status.endsWith('restarting') || status === 'dead') {
        handleNewKernel();
      }
    };
    const handleKernel = (_: unknown, { oldValue }: { oldValue: unknown }) => {
      if (oldValue) {
        handleNewKernel();
      }
    };
    session?.iopubMessage.connect(handleMessage);
    session?.statusChanged.connect(handleStatus);
    session?.kernelChanged.connect(handleKernel);
    this.disconnectNotebook = () => {
      session?.iopubMessage.disconnect(handleMessage);
      session?.statusChanged.disconnect(handleStatus);
      session?.kernelChanged.disconnect(handleKernel);
    };
  }

  private recordChange(): void {
    this.changeCount++;
    this.handleModelChange();
  }

  private discardReasons(): void {
    this.reasons.clear();
    this.query = undefined;
  }

  /** Start a new query if the state of `notebook` has changed, and schedule its next request. */
  private updateQuery(notebook: NotebookPanel): void {
    const pairs = this.listRowsWithCells().filter(([row]) => canBeOutdated(row));
    const sources = new Map(
      pairs.map(([row, cell]) => [row.series, cell.model.sharedModel.getSource()])
    );
    const signature = JSON.stringify([
      this.changeCount,
      this.model.refreshCount,
      pairs.map(([row]) => [row.id, row.status, row.verbs]),
      [...sources.values()]
    ]);
    if (signature !== this.query?.signature) {
      this.query = { signature, sources, timeoutCount: 0 };
      this.rowIds = new Map(pairs.map(([row]) => [row.series, row.id]));
    }
    const isPython = !getLanguageError(notebook.sessionContext, this.trans);
    if (this.query.sources.size && isPython && !this.isKernelNew) {
      void this.debouncer.invoke();
    }
  }

  /** Ask an idle kernel about the remaining rows. It answers as many as it can in 0.1 s. */
  private async sendRequest(): Promise<void> {
    const { query, rowIds } = this;
    const kernel = this.notebook?.sessionContext.session?.kernel;
    if (!query?.sources.size || kernel?.status !== 'idle' || this.isWaiting) {
      return; // The next poll of the listing tries again.
    }
    this.isWaiting = true;
    const request = { verb: 'explain', sources: Object.fromEntries(query.sources) } as const;
    // A kernel without nbcheckpoint, or with an earlier release of it, has no outdated rows.
    const reply = await sendRequestNow(kernel, request, this.trans).catch(() => undefined);
    this.isWaiting = false;
    if (query !== this.query) {
      return;
    }
    for (const line of reply?.report ?? []) {
      const { series, outdated } = JSON.parse(line) as IExplanation;
      this.reasons.set(series, { rowId: rowIds.get(series), text: outdated });
      query.sources.delete(series);
    }
    query.timeoutCount += reply?.report.length ? 0 : 1;
    if (!reply || reply.problem || query.timeoutCount >= MAX_TIMEOUT_COUNT) {
      query.sources.forEach((_, series) => this.reasons.delete(series));
      query.sources.clear();
    } else if (!reply.report.length) {
      // Ask for the first row last, so that it cannot hold up the others.
      const entries = [...query.sources];
      query.sources = new Map([...entries.slice(1), ...entries.slice(0, 1)]);
    }
    this.model.changed.emit();
  }

  /** Return each row of the active notebook that has a cell, with that cell. */
  private listRowsWithCells(): [IRow, Cell][] {
    const content = this.notebook?.content;
    if (!content || content.isDisposed) {
      return [];
    }
    const findCellIndex = createCellFinder(content);
    return this.model.ownRows.flatMap(row => {
      const cell = content.widgets[findCellIndex(row) ?? -1];
      return cell ? [[row, cell]] : [];
    });
  }

  /** Give a marker to the cell of each outdated row, and to no other cell. */
  private updateMarkers(): void {
    const labels = new Map<Cell, string>();
    for (const [row, cell] of this.listRowsWithCells()) {
      const reason = this.getReason(row).replaceAll('`', '');
      if (reason) {
        labels.set(cell, this.trans.__('Outdated: %1', reason));
      }
    }
    for (const [cell, marker] of this.markers) {
      if (!labels.has(cell)) {
        marker.remove();
        this.markers.delete(cell);
      }
    }
    for (const [cell, label] of labels) {
      const marker = this.markers.get(cell) ?? createMarker(cell);
      this.markers.set(cell, marker);
      marker.title = marker.ariaLabel = label;
    }
  }

  private notebook: NotebookPanel | null = null;
  private disconnectNotebook = () => {};
  /** Whether the kernel has run no cell since it was restarted or replaced. */
  private isKernelNew = false;
  private isWaiting = false;
  private changeCount = 0;
  private query?: IQuery;
  /** The version of each row in `query`, by series. */
  private rowIds = new Map<string, string>();
  private readonly reasons = new Map<string, { rowId?: string; text: string }>();
  private readonly markers = new Map<Cell, HTMLElement>();
  private readonly debouncer = new Debouncer(() => void this.sendRequest(), REQUEST_DELAY_MS);
}

/** Return whether `row` has a cell's result or snapshot that a run could still use. */
function canBeOutdated(row: IRow): boolean {
  const hasData = ['cell', 'snapshot'].includes(row.kind);
  return hasData && !['running', 'invalidated', 'damaged'].includes(row.status);
}

function createMarker(cell: Cell): HTMLElement {
  const marker = document.createElement('span');
  marker.className = 'nbcheckpoint-outdatedMarker';
  marker.role = 'img';
  return cell.node.appendChild(marker);
}
