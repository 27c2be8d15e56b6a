/** The action buttons of a row or a version. */

import { Button } from '@jupyterlab/ui-components';
import type { CommandRegistry } from '@lumino/commands';
import * as React from 'react';

import { getCommandId, type IRowAction } from '../actions';
import type { CheckpointRef } from '../schema';

interface IButtonProps {
  commands: CommandRegistry;
  target: CheckpointRef;
  tabIndex: number;
}

/** One icon button for each of `actions`, which executes the action's command on `target`. */
export function ActionButtons({ actions, ...props }: IButtonProps & { actions: IRowAction[] }) {
  return (
    <div className="nbcheckpoint-buttons">
      {actions.map(action => (
        <ActionButton key={action.inverseOf ?? action.name} action={action} {...props} />
      ))}
    </div>
  );
}

function ActionButton({
  action,
  commands,
  target,
  tabIndex
}: IButtonProps & { action: IRowAction }) {
  const id = React.useId();
  // If the button unmounts while it has the focus, as when a run ends, focus its row instead.
  React.useLayoutEffect(
    () => () => {
      if (document.activeElement?.id === id) {
        const row = document.activeElement.closest<HTMLElement>('[role="treeitem"]');
        queueMicrotask(() => row?.focus()); // Deferred, because React may still move the row.
      }
    },
    [id]
  );
  return (
    <Button
      id={id}
      minimal
      aria-label={action.label}
      title={action.caption}
      tabIndex={tabIndex}
      onClick={event => {
        event.stopPropagation();
        // Ignore the second click of a double click, which would execute the inverse action.
        if (event.detail < 2) {
          void commands.execute(getCommandId(action), target);
        }
      }}
    >
      <action.icon.react tag="span" />
    </Button>
  );
}
