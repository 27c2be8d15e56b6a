/** Deletion of the status lines that a kernel has emptied, as it does under `status = "quiet"`. */

import type { ICellModel, ICodeCellModel } from '@jupyterlab/cells';
import { isStream } from '@jupyterlab/nbformat';
import { NotebookActions } from '@jupyterlab/notebook';

/** Delete the emptied status lines of each cell that finishes, in any notebook. */
export function deleteEmptiedStatusLines(): void {
  NotebookActions.executed.connect((_, { cell }) => {
    if (!cell.isDisposed) {
      deleteEmptiedOutputs(cell.model);
    }
  });
}

function deleteEmptiedOutputs(model: ICellModel): void {
  if (model.type !== 'code') {
    return;
  }
  const { outputs, sharedModel } = model as ICodeCellModel;
  let hasDeleted = false;
  for (let index = outputs.length - 1; index >= 0; index--) {
    const fields = outputs.get(index).metadata.nbcheckpoint as { is_removed?: boolean } | undefined;
    if (fields?.is_removed) {
      // `outputs.remove` updates the shared model, which is what is saved, only for index 0.
      sharedModel.updateOutputs(index, index + 1, []);
      hasDeleted = true;
    }
  }
  // Join the text around a deleted line, as a hit shows it. That would detach updatable displays.
  if (hasDeleted && outputs.length > 1 && outputs.toJSON().every(isStream)) {
    outputs.fromJSON(outputs.toJSON());
  }
}
