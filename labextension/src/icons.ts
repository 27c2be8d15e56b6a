/** Icons that JupyterLab does not provide. */

import { LabIcon } from '@jupyterlab/ui-components';

function createIcon(name: string, pathData: string): LabIcon {
  return new LabIcon({
    name: `nbcheckpoint:${name}`,
    svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" width="16">
      <path class="jp-icon3" fill="#616161" fill-rule="evenodd" d="${pathData}"/></svg>`
  });
}

export const flagIcon = createIcon(
  'flag',
  'M3 2h2v1h17l-3.5 6 3.5 6H5v7H3zM7.2 9.3l3.2 3.2 5.4-5.4-1.4-1.4-4 4-1.8-1.8z'
);
export const pinIcon = createIcon(
  'pin',
  'M7 2h10v2h-1v6l3 4v2h-6v6h-2v-6H5v-2l3-4V4H7zm3 2v6.7L7.5 14h9L14 10.7V4z'
);
export const pinnedIcon = createIcon('pinned', 'M7 2h10v2h-1v6l3 4v2h-6v6h-2v-6H5v-2l3-4V4H7z');
export const adoptIcon = createIcon('adopt', 'M4 4h2v9h10V9l5 5-5 5v-4H4z');
