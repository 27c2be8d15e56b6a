/** The list of rows, as an ARIA tree with mouse and keyboard navigation. */

import { caretDownIcon, caretRightIcon, notebookIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { type IRowAction, isApplicable } from '../actions';
import type { IRow } from '../schema';
import { ActionButtons } from './buttons';
import { Paragraph, usePagination, VersionSummary } from './common';
import type { ISidebarContext } from './context';
import { RowDetails } from './details';
import { RunProgress } from './progress';

const PAGE_SIZE = 100;

/** The props of `CheckpointTree`. */
export interface ITreeProps {
  /** The accessible name of the tree. */
  label: string;
  rows: IRow[];
  context: ISidebarContext;
  /** Whether to show a heading above each notebook's rows. */
  showNotebookHeadings?: boolean;
  /** Called with a row when the user clicks it or presses Enter or Space on it. */
  onActivate?: (row: IRow) => void;
}

/** A paginated tree with one expandable item for each of `rows`. */
export function CheckpointTree({
  label,
  rows,
  context,
  showNotebookHeadings,
  onActivate
}: ITreeProps) {
  const [visibleRows, showMoreButton] = usePagination(rows, PAGE_SIZE, context.trans);
  const [selectedKey, setSelectedKey] = React.useState('');
  // Roving tab index: only one row and its buttons are in the tab order.
  const tabbableRow = visibleRows.find(row => getRowKey(row) === selectedKey) ?? visibleRows[0];
  return (
    <>
      <div role="tree" aria-label={label} onKeyDown={moveFocus}>
        {visibleRows.map((row, index) => (
          <React.Fragment key={getRowKey(row)}>
            {showNotebookHeadings && row.notebook !== visibleRows[index - 1]?.notebook && (
              <div className="nbcheckpoint-heading" role="presentation" title={row.notebook}>
                <notebookIcon.react tag="span" />
                <span className="nbcheckpoint-name">{row.notebook}</span>
              </div>
            )}
            <TreeItem
              row={row}
              context={context}
              isSelected={getRowKey(row) === selectedKey}
              tabIndex={row === tabbableRow ? 0 : -1}
              onFocus={() => setSelectedKey(getRowKey(row))}
              onActivate={() => onActivate?.(row)}
            />
          </React.Fragment>
        ))}
      </div>
      {showMoreButton}
    </>
  );
}

interface ITreeItemProps {
  row: IRow;
  context: ISidebarContext;
  isSelected: boolean;
  tabIndex: number;
  onFocus: () => void;
  onActivate: () => void;
}

function TreeItem({ row, context, isSelected, tabIndex, onFocus, onActivate }: ITreeItemProps) {
  const [isExpanded, setIsExpanded] = React.useState(false);
  const summaryId = React.useId();
  const activateItem = () => {
    setIsExpanded(!isExpanded);
    onActivate();
  };
  const keyHandlers: Record<string, () => void> = {
    ArrowRight: () => setIsExpanded(true),
    ArrowLeft: () => setIsExpanded(false),
    Enter: activateItem,
    ' ': activateItem
  };
  const renderButtons = (location: IRowAction['location']) => (
    <ActionButtons
      actions={context.actions.filter(
        action => action.location === location && isApplicable(action, row)
      )}
      commands={context.commands}
      target={{ owner: row.notebook, name: row.series }}
      tabIndex={tabIndex}
    />
  );
  const outdatedReason = context.outdatedTracker.getReason(row);
  const caretIcon = isExpanded ? caretDownIcon : caretRightIcon;
  return (
    <div
      role="treeitem"
      aria-label={row.name}
      aria-describedby={summaryId}
      aria-expanded={isExpanded}
      aria-selected={isSelected}
      data-status={row.status}
      tabIndex={tabIndex}
      onFocus={onFocus}
      onKeyDown={event => {
        const handleKey = keyHandlers[event.key];
        if (handleKey && event.target === event.currentTarget) {
          event.preventDefault();
          handleKey();
        }
      }}
    >
      <div className="nbcheckpoint-row" onClick={activateItem}>
        <caretIcon.react tag="span" className="nbcheckpoint-caret" />
        <span className="nbcheckpoint-name" title={row.name}>
          {row.name}
        </span>
        {renderButtons('name')}
        <div id={summaryId} className="nbcheckpoint-fullWidth">
          <VersionSummary version={row} trans={context.trans} />
          {outdatedReason && (
            <Paragraph className="nbcheckpoint-outdated">
              {context.trans.__('Outdated: %1', outdatedReason)}
            </Paragraph>
          )}
        </div>
        {row.position && (
          <div className="nbcheckpoint-fullWidth nbcheckpoint-runControls">
            <RunProgress name={row.name} position={row.position} status={row.status} />
            {renderButtons('progress')}
          </div>
        )}
        {row.verbs.includes('undo-adopt') && (
          <div className="nbcheckpoint-fullWidth nbcheckpoint-adoption">
            {context.trans.__('Adopted for the next run')}
            {renderButtons('adoption')}
          </div>
        )}
      </div>
      {isExpanded && <RowDetails row={row} context={context} tabIndex={tabIndex} />}
    </div>
  );
}

function getRowKey(row: IRow): string {
  return `${row.notebook}/${row.series}`;
}

/** Move the focus to another tree item if `event` is for Up, Down, Home or End. */
function moveFocus(event: React.KeyboardEvent<HTMLElement>): void {
  const items = [...event.currentTarget.querySelectorAll<HTMLElement>('[role="treeitem"]')];
  const index = items.findIndex(item => item.contains(event.target as Node));
  const nextIndex = { ArrowUp: index - 1, ArrowDown: index + 1, Home: 0, End: items.length - 1 }[
    event.key
  ];
  if (nextIndex !== undefined) {
    event.preventDefault();
    items[nextIndex]?.focus();
  }
}
