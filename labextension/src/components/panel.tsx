/** The side panel's Lumino widget, which hosts the React components. */

import { PathExt } from '@jupyterlab/coreutils';
import {
  Button,
  CommandToolbarButton,
  FilterBox,
  PanelWithToolbar,
  ReactWidget,
  SidePanel
} from '@jupyterlab/ui-components';
import type { Message } from '@lumino/messaging';
import { type PanelLayout, SplitPanel } from '@lumino/widgets';
import * as React from 'react';

import { revealCell } from '../cells';
import { CHECKPOINT_CELL, CLEAN, RESTORE_ALL } from '../commandIds';
import { flagIcon } from '../icons';
import { getLanguageError } from '../kernel';
import type { IRow } from '../schema';
import { Paragraph } from './common';
import type { ISidebarContext } from './context';
import { AutosaveNotice, StoreBar } from './storeBar';
import { CheckpointTree, type ITreeProps } from './tree';

/** Lumino updates a widget in one animation frame, and React renders it by the next but one. */
const RENDER_FRAME_COUNT = 3;

/** The side panel: a toolbar, a filter, and sections for the active notebook and the others. */
export class CheckpointsPanel extends SidePanel {
  /** Create a panel that displays `context.model`. `options` are passed to `SidePanel`. */
  constructor(
    private readonly context: ISidebarContext,
    options: SidePanel.IOptions
  ) {
    super(options);
    const { commands, model, trans } = context;
    this.id = 'nbcheckpoint-sidebar';
    this.title.icon = flagIcon;
    this.title.caption = trans.__('Cell Checkpoints');
    this.node.setAttribute('role', 'region');
    this.node.setAttribute('aria-label', this.title.caption);
    this.addClass('nbcheckpoint-panel');

    for (const id of [RESTORE_ALL, CLEAN]) {
      this.toolbar.addItem(id, new CommandToolbarButton({ commands, id, args: { toolbar: true } }));
    }
    const storeBar = new ReactView(() => <StoreBar {...context} />);
    storeBar.addClass('nbcheckpoint-storeBar');
    (this.layout as PanelLayout).insertWidget(1, storeBar);

    const filterBox = ReactWidget.create(
      <FilterBox
        placeholder={trans.__('Filter checkpoints')}
        useFuzzyFilter={false}
        updateFilter={(_, query = '') => {
          this.filterQuery = query.trim().toLowerCase();
          updateViews();
        }}
      />
    );
    filterBox.addClass('nbcheckpoint-filter');
    (this.layout as PanelLayout).insertWidget(2, filterBox);

    const ownRowsView = new ReactView(() => this.renderOwnRows());
    const otherRowsView = new ReactView(() => this.renderOtherRows());
    const ownSection = this.addSection(ownRowsView, trans.__('This Notebook'), 4);
    this.addSection(otherRowsView, trans.__('Other Notebooks'), 1);

    const updateViews = () => {
      if (this.isVisible) {
        const path = model.notebook?.context.localPath;
        ownSection.title.label = path ? PathExt.basename(path) : trans.__('This Notebook');
        [storeBar, ownRowsView, otherRowsView].forEach(view => view.update());
      }
    };
    model.changed.connect(updateViews);
  }

  /** Move the focus to the list. If that is still loading, do so as soon as it has rendered. */
  requestFocus(): void {
    const { model } = this.context;
    const previousElement = document.activeElement;
    void model
      .loadListing()
      .catch(() => undefined) // The panel displays the error.
      .then(async () => {
        for (let frame = 0; frame < RENDER_FRAME_COUNT; frame++) {
          await new Promise(requestAnimationFrame);
        }
        // Do not take the focus from where the user has moved it meanwhile.
        if ([previousElement, document.body].includes(document.activeElement)) {
          this.focusList();
        }
      });
  }

  protected override onAfterAttach(message: Message): void {
    super.onAfterAttach(message);
    this.context.model.isPanelVisible = this.isVisible;
  }

  protected override onBeforeDetach(): void {
    this.context.model.isPanelVisible = false;
  }

  protected override onAfterShow(): void {
    this.context.model.isPanelVisible = true;
  }

  protected override onAfterHide(): void {
    this.context.model.isPanelVisible = false;
  }

  protected override onActivateRequest(): void {
    this.focusList();
  }

  private focusList(): void {
    const selector = '[role="treeitem"][tabindex="0"], .nbcheckpoint-message button';
    this.node.querySelector<HTMLElement>(selector)?.focus();
  }

  private addSection(view: ReactView, label: string, stretchFactor: number): PanelWithToolbar {
    const section = new PanelWithToolbar();
    section.title.label = label;
    section.addClass('nbcheckpoint-section');
    section.addWidget(view);
    SplitPanel.setStretch(section, stretchFactor);
    this.addWidget(section);
    return section;
  }

  private renderOwnRows(): React.ReactElement | null {
    const { model, trans } = this.context;
    const { notebook, ownRows } = model;
    if (!notebook) {
      return <Placeholder>{trans.__('Open a notebook to see its checkpoints.')}</Placeholder>;
    }
    const error = model.error ?? getLanguageError(notebook.sessionContext, trans);
    return (
      <React.Fragment key={notebook.id}>
        {error && (
          <Paragraph className="nbcheckpoint-message nbcheckpoint-warning">
            {error.message}
          </Paragraph>
        )}
        <AutosaveNotice {...this.context} />
        {!error && model.listing && !ownRows.length && <GettingStarted {...this.context} />}
        {this.renderFilteredTree(ownRows, {
          label: trans.__('Checkpoints of this notebook'),
          onActivate: row => revealCell(notebook.content, row)
        })}
      </React.Fragment>
    );
  }

  private renderOtherRows(): React.ReactElement | null {
    const { model, trans } = this.context;
    const { otherRows } = model;
    if (model.listing && !otherRows.length) {
      return (
        <Placeholder>{trans.__('No other notebook has checkpoints in this store.')}</Placeholder>
      );
    }
    const label = trans.__('Checkpoints of other notebooks');
    return this.renderFilteredTree(otherRows, { label, showNotebookHeadings: true });
  }

  private renderFilteredTree(
    rows: IRow[],
    props: Omit<ITreeProps, 'rows' | 'context'>
  ): React.ReactElement | null {
    const { context, filterQuery } = this;
    const matchingRows = rows.filter(row =>
      [row.name, ...row.variables].some(name => name.toLowerCase().includes(filterQuery))
    );
    if (matchingRows.length) {
      return <CheckpointTree rows={matchingRows} context={context} {...props} />;
    }
    return rows.length ? (
      <Placeholder>{context.trans.__('Nothing matches the filter.')}</Placeholder>
    ) : null;
  }

  private filterQuery = '';
}

/** A widget that calls `render` on each update. */
class ReactView extends ReactWidget {
  constructor(protected readonly render: () => React.ReactElement | null) {
    super();
  }
}

/** The text that a section shows instead of rows. */
function Placeholder({ children }: { children: string }) {
  return <Paragraph className="nbcheckpoint-message">{children}</Paragraph>;
}

/** The instructions for a notebook that has no checkpoints. */
function GettingStarted({ commands, model, trans }: ISidebarContext) {
  return (
    <div className="nbcheckpoint-message">
      <h3>{trans.__('No checkpoints yet')}</h3>
      <p>{trans.__('Load the extension once:')}</p>
      <pre>%load_ext nbcheckpoint</pre>
      <p>
        {trans.__(
          'Then begin a slow cell with this line. Its results persist across kernel restarts.'
        )}
      </p>
      <pre>%%checkpoint</pre>
      <Button
        className="jp-mod-styled jp-mod-accept"
        title={commands.caption(CHECKPOINT_CELL)}
        disabled={!commands.isEnabled(CHECKPOINT_CELL)}
        onClick={() => void commands.execute(CHECKPOINT_CELL)}
      >
        {commands.label(CHECKPOINT_CELL)}
      </Button>
      <p>
        {model.listing?.autosave
          ? trans.__('Autosave is on: all variables are saved after each cell.')
          : trans.__('Or turn on Autosave, above, to save all variables after each cell.')}
      </p>
      <p>
        {model.listing?.autocache
          ? trans.__('Autocache is on: slow cells are saved with no magic.')
          : trans.__('With Autocache on, slow cells need no magic.')}
      </p>
    </div>
  );
}
