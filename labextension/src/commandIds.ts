/** IDs of the commands that do not act on a single row. */

export const SHOW_PANEL = 'nbcheckpoint:list';
export const RESTORE_ALL = 'nbcheckpoint:restore-all';
export const CLEAN = 'nbcheckpoint:clean';
export const AUTOSAVE = 'nbcheckpoint:autosave';
export const AUTOCACHE = 'nbcheckpoint:autocache';
export const CHECKPOINT_CELL = 'nbcheckpoint:checkpoint-cell';
