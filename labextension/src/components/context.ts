/** The dependencies that the panel passes to its components. */

import type { TranslationBundle } from '@jupyterlab/translation';
import type { CommandRegistry } from '@lumino/commands';

import type { IRowAction } from '../actions';
import type { ListingModel } from '../model';
import type { OutdatedTracker } from '../outdated';

/** The objects that the panel's components need to render rows and execute commands. */
export interface ISidebarContext {
  actions: IRowAction[];
  commands: CommandRegistry;
  model: ListingModel;
  outdatedTracker: OutdatedTracker;
  trans: TranslationBundle;
}
