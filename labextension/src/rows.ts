/** Queries on the rows of a listing. */

import type { CheckpointRef, IListing, IRow } from './schema';

/** Return the rows of `listing` that belong to the notebook for which it was requested. */
export function getOwnRows(listing: IListing): IRow[] {
  return listing.rows.filter(row => row.notebook === listing.notebook);
}

/** Return the rows of `listing` that Restore All restores. */
export function getRestorableRows(listing: IListing): IRow[] {
  return getOwnRows(listing).filter(row => row.verbs.includes('restore') && row.kind !== 'backup');
}

/** Return the requested notebook's last row in `listing` whose name or series matches `target`. */
export function findOwnRow(listing: IListing, target: CheckpointRef): IRow | undefined {
  const { owner, name } = target;
  return getOwnRows(listing).findLast(
    row => (!owner || owner === row.notebook) && [row.series, row.name].includes(name)
  );
}
