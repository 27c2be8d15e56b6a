/** The table that compares the versions of a checkpoint, and the diff of their code. */

import type { TranslationBundle } from '@jupyterlab/translation';
import * as React from 'react';

import type { IComparison } from '../schema';
import { usePagination } from './common';

const PAGE_SIZE = 20;

interface ITableProps {
  comparison: IComparison;
  /** The IDs of the row's current version, and of the version that was last restored. */
  currentId: string;
  restoredId: string;
  trans: TranslationBundle;
}

/** A table with a row for each version, and a column for each input and result that differs. */
export function ComparisonTable({ comparison, currentId, restoredId, trans }: ITableProps) {
  const { inputs, results } = comparison;
  const [versions, showMoreButton] = usePagination(comparison.versions, PAGE_SIZE, trans);
  if (!inputs.length && !results.length) {
    return null;
  }
  const getResultClass = (index: number) => (index ? undefined : 'nbcheckpoint-firstResult');
  return (
    <>
      <div className="nbcheckpoint-comparison" tabIndex={-1}>
        <table aria-label={trans.__('Inputs and results of each version')}>
          <thead>
            <tr>
              {inputs.map(name => (
                <th key={name}>{name}</th>
              ))}
              {results.map((name, index) => (
                <th key={name} className={getResultClass(index)}>
                  {name}
                </th>
              ))}
              <td />
            </tr>
          </thead>
          <tbody>
            {versions.map(version => (
              <tr key={version.id} aria-current={version.id === currentId}>
                {inputs.map(name => (
                  <ValueCell key={name} text={version.inputs[name]} />
                ))}
                {results.map((name, index) => (
                  <ValueCell
                    key={name}
                    text={version.results[name]}
                    className={getResultClass(index)}
                  />
                ))}
                <td className="nbcheckpoint-versionMarks">
                  {[
                    version.id === currentId && trans.__('current'),
                    version.id === restoredId && trans.__('restored')
                  ]
                    .filter(Boolean)
                    .join(', ')}
                </td>
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      {showMoreButton}
    </>
  );
}

/** A cell with `text`. A long fraction is rounded, and the tooltip has all of its digits. */
function ValueCell({ text = '', className }: { text?: string; className?: string }) {
  const isLongFraction = /^-?\d+\.\d{6,}(e[+-]\d+)?$/.test(text);
  const digitCount = Math.max(5, Math.min(text.indexOf('.') + 1, 21));
  return (
    <td className={className} title={text}>
      {isLongFraction ? Number(Number(text).toPrecision(digitCount)) : text}
    </td>
  );
}

/** The lines of the unified `diff`, with those that were added or removed highlighted. */
export function CodeDiff({ diff }: { diff: string }) {
  return (
    <pre className="nbcheckpoint-diff">
      {diff.split('\n').map((line, index) => (
        <div key={index} data-change={line[0]}>
          {line}
        </div>
      ))}
    </pre>
  );
}
