/** Stateless components and a pagination hook, shared by the panel and the dialogs. */

import type { TranslationBundle } from '@jupyterlab/translation';
import { Button } from '@jupyterlab/ui-components';
import * as React from 'react';

import { formatMetadata, formatStatus } from '../format';
import type { IVersion } from '../schema';

/** A paragraph of the plain text `children`, with spans in backticks rendered as code. */
export function Paragraph({ children, className }: { children: string; className?: string }) {
  const segments = children.split(/`([^`]+)`/);
  return (
    <p className={className}>
      {segments.map((segment, index) => (index % 2 ? <code key={index}>{segment}</code> : segment))}
    </p>
  );
}

/** A line with the status and the metadata of `version`. */
export function VersionSummary({
  version,
  trans
}: {
  version: IVersion;
  trans: TranslationBundle;
}) {
  return (
    <div className="nbcheckpoint-summary">
      <span className="nbcheckpoint-status" data-status={version.status}>
        {formatStatus(version, trans)}
      </span>
      {formatMetadata(version, trans).map(field => (
        <span key={field}>{field}</span>
      ))}
    </div>
  );
}

/**
 * Paginate `items`, because rendering thousands at once would block the page.
 *
 * @returns The visible items, and a button that shows `pageSize` more if any are hidden.
 */
export function usePagination<T>(
  items: T[],
  pageSize: number,
  trans: TranslationBundle
): [visibleItems: T[], showMoreButton: React.ReactNode] {
  const [visibleCount, setVisibleCount] = React.useState(pageSize);
  const showMoreButton = items.length > visibleCount && (
    <Button
      minimal
      className="nbcheckpoint-showMore"
      onClick={() => setVisibleCount(visibleCount + pageSize)}
    >
      {trans.__('Show more (%1 left)', items.length - visibleCount)}
    </Button>
  );
  return [items.slice(0, visibleCount), showMoreButton];
}
