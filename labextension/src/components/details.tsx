/** The contents of an expanded row. */

import type { TranslationBundle } from '@jupyterlab/translation';
import * as React from 'react';

import type { IRowAction } from '../actions';
import { formatSize } from '../format';
import type { IOtherVersion, IRow, IRowDetails, IVariable, IVersion } from '../schema';
import { ActionButtons } from './buttons';
import { Paragraph, usePagination, VersionSummary } from './common';
import { CodeDiff, ComparisonTable } from './comparison';
import type { ISidebarContext } from './context';

const VARIABLE_PAGE_SIZE = 20;
const VERSION_PAGE_SIZE = 5;

interface IDetailsProps {
  row: IRow;
  context: ISidebarContext;
  /** The tab index of the buttons. */
  tabIndex: number;
}

/**
 * Fetch the details of the row or version `name` of `row`'s notebook.
 *
 * They are fetched again when the row changes, and after each command.
 */
function useDetails(
  { model }: ISidebarContext,
  row: IRow,
  name: string
): IRowDetails | Error | undefined {
  const [details, setDetails] = React.useState<IRowDetails | Error>();
  const path = model.notebook?.context.localPath ?? '';
  const { notebook: owner, id, status, version_count, pin_count } = row;
  const { refreshCount } = model;
  React.useEffect(() => {
    let isCurrent = true;
    void model.client
      .fetchDetails(path, { owner, name })
      .catch((error: Error) => error)
      .then(result => isCurrent && setDetails(result));
    return () => {
      isCurrent = false;
    };
  }, [model, path, owner, name, id, status, version_count, pin_count, refreshCount]);
  return details;
}

/** The variables, figure and other versions of `row`. */
export function RowDetails({ row, context, tabIndex }: IDetailsProps) {
  const { trans } = context;
  const details = useDetails(context, row, row.series);
  return (
    <div className="nbcheckpoint-details" role="group">
      {row.problem && (
        <Paragraph className="nbcheckpoint-error">
          {row.trusted
            ? trans.__(
                'The checkpoint cannot be loaded: %1. Run the cell to save it again.',
                row.problem
              )
            : trans.__(
                'The checkpoint has an untrusted signer, and loading it can run arbitrary code. If you trust the signer, run `%checkpoints trust`.'
              )}
        </Paragraph>
      )}
      {details instanceof Error ? (
        <Paragraph className="nbcheckpoint-error">{details.message}</Paragraph>
      ) : (
        details && <DetailsBody {...{ details, row, context, tabIndex }} />
      )}
    </div>
  );
}

function DetailsBody({
  details,
  row,
  context,
  tabIndex
}: IDetailsProps & { details: IRowDetails }) {
  const { actions, commands, trans } = context;
  const [versions, moreVersionsButton] = usePagination(details.versions, VERSION_PAGE_SIZE, trans);
  // An unfinished run has Adopt next to its progress bar. Other rows show it only when expanded.
  const adoptActions = row.position ? [] : selectActions(actions, row, ['adopt']);
  return (
    <>
      <VersionContents details={details} name={row.name} trans={trans} />
      {row.kind === 'step' && (
        <Paragraph>{trans.__('Call the function to get a cached result.')}</Paragraph>
      )}
      {details.reason && <Paragraph>{trans.__('Ran because %1', details.reason)}</Paragraph>}
      {details.never_hits && (
        <Paragraph>{trans.__('Always runs, because %1', details.never_hits)}</Paragraph>
      )}
      {adoptActions.length > 0 && (
        <div className="nbcheckpoint-adoptPrompt">
          <Paragraph>
            {row.kind === 'step'
              ? trans.__('Adopt these calls to reuse them after the code changes')
              : trans.__('Adopt this result to reuse it after code or inputs change')}
          </Paragraph>
          <ActionButtons
            {...{ commands, tabIndex }}
            actions={adoptActions}
            target={{ owner: row.notebook, name: row.kind === 'step' ? row.series : row.id }}
          />
        </div>
      )}
      <ComparisonTable
        comparison={details.comparison}
        currentId={row.id}
        restoredId={details.restored}
        trans={trans}
      />
      {versions.length > 0 && <h4>{trans.__('Other versions')}</h4>}
      {versions.map(version => (
        <OtherVersion key={version.id} {...{ version, details, row, context, tabIndex }} />
      ))}
      {moreVersionsButton}
    </>
  );
}

/** An earlier `version` of a row that has `details`. It expands to show its contents. */
function OtherVersion({
  version,
  details,
  row,
  context,
  tabIndex
}: IDetailsProps & { version: IOtherVersion; details: IRowDetails }) {
  const { actions, commands, trans } = context;
  const [isExpanded, setIsExpanded] = React.useState(false);
  const inputs = details.comparison.versions.find(({ id }) => id === version.id)?.inputs ?? {};
  const inputsText = Object.entries(inputs)
    .map(([name, value]) => `${name} = ${value}`)
    .join(', ');
  const actionNames = ['restore', 'undo', 'adopt', 'pin', 'unpin'];
  return (
    <div className="nbcheckpoint-version" title={version.id}>
      <details onToggle={event => setIsExpanded(event.currentTarget.open)}>
        <summary tabIndex={tabIndex}>
          {inputsText && <code>{inputsText}</code>}
          {version.id === details.restored && <p>{trans.__('Last restored')}</p>}
          <VersionSummary version={version} trans={trans} />
          {version.position && <p>{trans.__('At %1', version.position.text)}</p>}
          {!inputsText && version.reason && (
            <Paragraph>{trans.__('Ran because %1', version.reason)}</Paragraph>
          )}
        </summary>
        {isExpanded && <OtherVersionContents {...{ version, row, context }} />}
      </details>
      <ActionButtons
        {...{ commands, tabIndex }}
        actions={selectActions(actions, version, actionNames)}
        target={{ owner: row.notebook, name: version.id }}
      />
    </div>
  );
}

function OtherVersionContents({
  version,
  row,
  context
}: Omit<IDetailsProps, 'tabIndex'> & { version: IOtherVersion }) {
  const details = useDetails(context, row, version.id);
  if (details instanceof Error) {
    return <Paragraph className="nbcheckpoint-error">{details.message}</Paragraph>;
  }
  return (
    <>
      {details && <VersionContents details={details} name={row.name} trans={context.trans} />}
      {version.code_diff && <CodeDiff diff={version.code_diff} />}
    </>
  );
}

/** The variables and the figure in `details` of the checkpoint `name`. */
function VersionContents(props: { details: IRowDetails; name: string; trans: TranslationBundle }) {
  const { details, trans } = props;
  const [variables, showMoreButton] = usePagination(details.variables, VARIABLE_PAGE_SIZE, trans);
  return (
    <>
      {variables.map(variable => (
        <VariableSummary key={variable.name} {...variable} />
      ))}
      {showMoreButton}
      {Object.entries(details.unsaved).map(([name, reason]) => (
        <Paragraph key={name}>{trans.__('`%1` was not saved: %2', name, reason)}</Paragraph>
      ))}
      {details.figure && <img src={details.figure} alt={trans.__('Figure of %1', props.name)} />}
    </>
  );
}

/** Return those of `actions` that have one of `names`, and that apply to `version`. */
function selectActions(actions: IRowAction[], version: IVersion, names: string[]): IRowAction[] {
  return actions.filter(({ name }) => names.includes(name) && version.verbs.includes(name));
}

function VariableSummary({ name, type, shape, bytes, preview }: IVariable) {
  // An untrusted manifest may hold any JSON in these fields, and React throws on an object child.
  const fields = [type, Array.isArray(shape) && shape.join(' × '), bytes && formatSize(bytes)];
  return (
    <div className="nbcheckpoint-variable">
      <code>{name}</code> <span>{fields.filter(Boolean).join(', ')}</span>
      {preview && (
        <div className="nbcheckpoint-preview" title={String(preview)}>
          {String(preview)}
        </div>
      )}
    </div>
  );
}
