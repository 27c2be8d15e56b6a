/** The client for the server extension's REST API. */

import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';
import type { TranslationBundle } from '@jupyterlab/translation';

import type {
  CheckpointRef,
  ICleanupReport,
  IListing,
  IRowDetails,
  IRunOutcome,
  ISwitchStates,
  SwitchName
} from './schema';

/** nbcheckpoint responded with HTTP 400, as it does to all requests while a setting is invalid. */
export class BadRequestError extends Error {}

/**
 * A client for the routes under `BASE_URL/nbcheckpoint/`.
 *
 * In each method, `notebookPath` is a path as in the contents API, and selects the store. A failed
 * request rejects with an error whose message is written for the user.
 */
export class ServerClient {
  /** Create a client that passes each warning in a response header to `onWarning`. */
  constructor(
    private readonly settings: ServerConnection.ISettings,
    private readonly trans: TranslationBundle,
    private readonly onWarning: (message: string) => void
  ) {}

  /** Fetch the listing for `notebookPath`. While its ETag matches, return the cached object. */
  async fetchListing(notebookPath: string): Promise<IListing> {
    const cache = this.listingCache;
    const headers: HeadersInit = cache ? { 'If-None-Match': cache.etag } : {};
    const response = await this.sendRequest('list', { notebook: notebookPath }, { headers });
    if (cache && response.status === 304) {
      return cache.listing;
    }
    const listing = (await response.json()) as IListing;
    const etag = response.headers.get('Etag');
    this.listingCache = etag ? { etag, listing } : undefined;
    return listing;
  }

  /** Fetch the variables, figure and other versions of `target`. */
  fetchDetails(notebookPath: string, target: CheckpointRef): Promise<IRowDetails> {
    return this.requestJson('show', { notebook: notebookPath, ...target });
  }

  /** Fetch how the run of the checkpoint `name` that began at the Unix time `started` ended. */
  fetchRunOutcome(
    notebookPath: string,
    { name, started }: { name: string; started: number }
  ): Promise<IRunOutcome> {
    return this.requestJson('outcome', { notebook: notebookPath, name, started: String(started) });
  }

  /** Apply the action `actionName` to `target`, and return one result for each affected row. */
  postAction<T>(actionName: string, notebookPath: string, target: CheckpointRef): Promise<T[]> {
    return this.requestJson(actionName, { notebook: notebookPath, ...target }, { method: 'POST' });
  }

  /** Fetch the versions that Clean can delete from the store of `notebookPath`. */
  fetchCleanupPlan(notebookPath: string): Promise<ICleanupReport> {
    return this.requestJson('clean', { notebook: notebookPath });
  }

  /** Delete those versions in `ids` that are still deletable, and return what was deleted. */
  deleteVersions(notebookPath: string, ids: string[]): Promise<ICleanupReport> {
    return this.postJson('clean', notebookPath, { ids });
  }

  /** Fetch which switches are on for `notebookPath`. */
  fetchSwitchStates(notebookPath: string): Promise<ISwitchStates> {
    return this.requestJson('autosave', { notebook: notebookPath });
  }

  /** Set the switch `name` of `notebookPath` to `enabled`, and return the new states. */
  setSwitchState(notebookPath: string, name: SwitchName, enabled: boolean): Promise<ISwitchStates> {
    return this.postJson(name, notebookPath, { on: enabled });
  }

  private postJson<T>(route: string, notebookPath: string, body: object): Promise<T> {
    const init = { method: 'POST', body: JSON.stringify(body) };
    return this.requestJson(route, { notebook: notebookPath }, init);
  }

  private async requestJson<T>(
    route: string,
    query: Record<string, string>,
    init?: RequestInit
  ): Promise<T> {
    const response = await this.sendRequest(route, query, init);
    return (await response.json()) as T;
  }

  private async sendRequest(
    route: string,
    query: Record<string, string>,
    init: RequestInit = {}
  ): Promise<Response> {
    const { settings, trans } = this;
    const url = URLExt.join(settings.baseUrl, 'nbcheckpoint', route);
    const response = await ServerConnection.makeRequest(
      url + URLExt.objectToQueryString(query),
      init,
      settings
    ).catch(() => {
      throw new Error(trans.__('The Jupyter server is not responding. Check that it is running.'));
    });
    const warnings = decodeURIComponent(response.headers.get('Nbcheckpoint-Warnings') ?? '[]');
    (JSON.parse(warnings) as string[]).forEach(message => this.onWarning(message));
    if (response.ok || response.status === 304) {
      return response;
    }
    const body = (await response.json().catch(() => ({}))) as Record<string, string | undefined>;
    if (body.problem) {
      throw response.status === 400 ? new BadRequestError(body.problem) : new Error(body.problem);
    }
    throw new Error(
      response.status === 404
        ? trans.__(
            'The server has not loaded nbcheckpoint, so checkpoints cannot be listed. Restart Jupyter; if that does not help, first run `jupyter server extension enable nbcheckpoint`.'
          )
        : trans.__(
            'The server rejected the request (%1). Log in again, or check the server log.',
            body.message ?? response.statusText
          )
    );
  }

  private listingCache?: { etag: string; listing: IListing };
}
