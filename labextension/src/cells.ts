/** Mapping between checkpoints and notebook cells, and editing of the cell magic. */

import type { ICellModel } from '@jupyterlab/cells';
import type { Notebook } from '@jupyterlab/notebook';

import type { IRow } from './schema';

const CELL_MAGIC_PATTERN = /^\s*%%checkpoint(?!\S)(.*)/;
const LOAD_EXTENSION_PATTERN = /^\s*%(?:re)?load_ext\s+nbcheckpoint\b/m;
/** The kinds of checkpoint that a `%%checkpoint` cell produces. */
const CELL_KINDS = ['cell', 'snapshot', 'start'];

/** Return whether `cell` is a code cell whose source is not blank. */
export function hasCode(cell: ICellModel): boolean {
  return cell.type === 'code' && cell.sharedModel.getSource().trim() !== '';
}

/** Return whether the source of `cell` starts with `%%checkpoint`. */
export function isCheckpointed(cell: ICellModel): boolean {
  return CELL_MAGIC_PATTERN.test(cell.sharedModel.getSource());
}

/** Return a function that maps a row to the index of its cell in `notebook`, if there is one. */
export function createCellFinder(notebook: Notebook): (row: IRow) => number | undefined {
  const indexById = new Map<string, number>();
  const indexByName = new Map<string, number>();
  notebook.widgets.forEach(({ model }, index) => {
    indexById.set(model.id, index);
    indexByName.set(parseCheckpointName(model), index);
  });
  // Fall back to the name: batch runners send no cell IDs, and nbformat before 4.5 stores none.
  return row =>
    indexById.get(row.cell) ??
    (CELL_KINDS.includes(row.kind) ? indexByName.get(row.name) : undefined);
}

/**
 * Return the index of the cell of `row` in `notebook`, if running that cell would use checkpoints.
 *
 * @param isAutocacheOn - Whether a cell uses them even if it does not start with `%%checkpoint`.
 */
export function findCheckpointedCellIndex(
  notebook: Notebook,
  row: IRow,
  isAutocacheOn: boolean
): number | undefined {
  const index = createCellFinder(notebook)(row);
  const cell = notebook.widgets[index ?? -1];
  return cell && (isAutocacheOn || isCheckpointed(cell.model)) ? index : undefined;
}

/**
 * Return `rows` sorted by the index of their cells in `notebook`.
 *
 * Rows without a cell come last, in their original order. The autosave row always comes first;
 * otherwise it would move each time that it is saved.
 */
export function sortByCellIndex(rows: IRow[], notebook: Notebook): IRow[] {
  const findCellIndex = createCellFinder(notebook);
  const getSortKey = (row: IRow) =>
    row.kind === 'autosave' ? -1 : (findCellIndex(row) ?? notebook.widgets.length);
  return rows.toSorted((left, right) => getSortKey(left) - getSortKey(right));
}

/** Activate the cell of `row` and scroll to it, if `notebook` contains that cell. */
export function revealCell(notebook: Notebook, row: IRow): void {
  const index = createCellFinder(notebook)(row);
  if (index !== undefined) {
    notebook.deselectAll();
    notebook.activeCellIndex = index;
    void notebook.scrollToItem(index, 'smart');
  }
}

/**
 * Insert `%%checkpoint` as the first line of `cell`.
 *
 * If no earlier cell of `notebook` loads the extension, also insert `%load_ext nbcheckpoint` as the first
 * code cell, so that Run All works.
 */
export function addCellMagic(notebook: Notebook, cell: ICellModel): void {
  cell.sharedModel.updateSource(0, 0, '%%checkpoint\n');
  const cells = notebook.widgets.map(({ model }) => model);
  if (!cells.slice(0, cells.indexOf(cell)).some(hasLoadExtensionMagic)) {
    const firstCodeCellIndex = cells.findIndex(({ type }) => type === 'code');
    notebook.model?.sharedModel.insertCell(firstCodeCellIndex, {
      cell_type: 'code',
      source: '%load_ext nbcheckpoint'
    });
    notebook.activeCellIndex = cells.indexOf(cell) + 1;
  }
}

function hasLoadExtensionMagic(cell: ICellModel): boolean {
  return cell.type === 'code' && LOAD_EXTENSION_PATTERN.test(cell.sharedModel.getSource());
}

/** Return the unquoted NAME in the `%%checkpoint NAME` line of `cell`, or an empty string. */
function parseCheckpointName(cell: ICellModel): string {
  const magicArguments = CELL_MAGIC_PATTERN.exec(cell.sharedModel.getSource())?.[1] ?? '';
  const name = magicArguments.replace(/\s--.*/, '').trim();
  return name.replace(/^(["'])(.*)\1$/, '$2').replace(/\s+/g, ' ');
}
