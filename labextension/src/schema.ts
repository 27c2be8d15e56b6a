/** Types of the REST API's parameters and responses. Field names match the JSON. */

import type { IOutput } from '@jupyterlab/nbformat';

/** The position of an unfinished run. */
export interface IPosition {
  /** A description of the position, such as "item 4 of 10". */
  text: string;
  /** The number of finished items of the outermost loop, or null if it is unknown. */
  done: number | null;
  /** The total number of items of the outermost loop, or null if it is unknown. */
  total: number | null;
  /** The number of function calls that a running cell has finished, if it has any. */
  calls?: number;
  /** The number of those calls whose stored result was reused. */
  reused?: number;
}

/** One stored version of a checkpoint. */
export interface IVersion {
  id: string;
  /** The key that all versions of the same checkpoint share. */
  series: string;
  kind: string;
  status: string;
  trusted: boolean;
  pinned: boolean;
  /** The reason why the version cannot be loaded, or an empty string. */
  problem: string;
  /** The names of the actions that currently apply to the version. */
  verbs: string[];
  /** Null unless the version belongs to an unfinished run. */
  position: IPosition | null;
  /** An ISO 8601 timestamp, or null if the manifest is unreadable. */
  created: string | null;
  seconds: number;
  dollars: number;
  bytes: number;
  variables: string[];
  /** The number of cached calls. Only steps have this field. */
  calls?: number;
}

/** A row of the listing: the current version of one checkpoint of one notebook. */
export interface IRow extends IVersion {
  name: string;
  /** The owning notebook's name in the store. */
  notebook: string;
  /** The ID of the cell that produced the checkpoint, or an empty string. */
  cell: string;
  version_count: number;
  pin_count: number;
}

/** The features that are turned on or off for each notebook. Each is also a route. */
export const SWITCH_NAMES = ['autocache', 'autosave'] as const;
export type SwitchName = (typeof SWITCH_NAMES)[number];

/** The response of the `autosave` and `autocache` routes. */
export interface ISwitchStates {
  /** The notebook's absolute path. */
  file: string;
  /** Whether autosave is enabled for the notebook. */
  autosave: boolean;
  /** Whether autocache is enabled for the notebook. */
  autocache: boolean;
}

/** The response of the `list` route: the contents of a notebook's store. */
export interface IListing extends ISwitchStates {
  /** The store's absolute path. */
  store: string;
  /** The requested notebook's name in the store. */
  notebook: string;
  /** The total size of the listed checkpoints. */
  bytes: number;
  /** The `max_size` setting, in bytes. */
  limit: number;
  rows: IRow[];
}

/** The response of the `clean` route: what would be deleted (GET) or was deleted (POST). */
export interface ICleanupReport {
  /** The IDs of the versions. */
  ids: string[];
  /** Version counts and freed bytes for each checkpoint name. */
  names: { name: string; old: number; invalidated: number; freed: number }[];
  /** The size of orphaned files, in bytes. */
  leftovers: number;
  /** The total size, in bytes. */
  freed: number;
  /** Whether there is enough to delete to ask for confirmation. */
  is_worth_asking: boolean;
  has_remote: boolean;
}

/** The metadata of one saved variable. */
export interface IVariable {
  name: string;
  type: string;
  shape: number[] | null;
  bytes: number | null;
  preview: string;
}

/** The response of the `show` route: the contents of an expanded row. */
export interface IRowDetails {
  variables: IVariable[];
  /** For each variable that was not saved, the reason. */
  unsaved: Record<string, string>;
  /** The reason why the cell ran, or an empty string. */
  reason: string;
  /** The reason why the cell is uncacheable, or an empty string. */
  never_hits: string;
  /** The last figure as a data URL, or an empty string. */
  figure: string;
  /** The row's other versions. */
  versions: IOtherVersion[];
  comparison: IComparison;
  /** The ID of the version that was last restored, or an empty string. */
  restored: string;
}

/** A version other than the current one of its row. */
export interface IOtherVersion extends IVersion {
  reason: string;
  /** The changes from the current version's code to this one's, or an empty string. */
  code_diff: string;
}

/** The inputs and the scalar results that differ between the versions of a row. */
export interface IComparison {
  inputs: string[];
  results: string[];
  versions: { id: string; inputs: Record<string, string>; results: Record<string, string> }[];
}

/** The response of the `outcome` route: how a cell's run ended. */
export interface IRunOutcome {
  /** Null if the run has left no checkpoint. */
  status: string | null;
  position: IPosition | null;
  /** The recorded outputs, if the run is complete and its checkpoint is trusted. */
  outputs: IOutput[] | null;
}

/** The checkpoint that an action applies to. An interface would not be assignable to JSON. */
export type CheckpointRef = {
  /** The owning notebook's name in the store, or an empty string for the requested notebook. */
  owner: string;
  /** A row's name or series, or a version ID. */
  name: string;
};
