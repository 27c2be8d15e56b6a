"""How long foreground code waits for a remote before it continues without it."""

import math

from nbcheckpoint.storage.manifest import Manifest

# For the manifests of one series, before a cell or a step runs.
LOOKUP_TIMEOUT_SECONDS = 5.0
# For the manifests that `load` or `%load_ext` needs.
VIEW_TIMEOUT_SECONDS = 30.0
# For the packs of a step.
PACK_TIMEOUT_SECONDS = 60.0
MIN_DOWNLOAD_TIMEOUT_SECONDS = 10.0


def get_download_timeout(manifest: Manifest) -> float:
    """Return the seconds after which recomputing `manifest`'s result is better than downloading it.

    The timeout is infinite for a result that cost money.
    """
    if manifest.dollars:
        return math.inf
    return max(MIN_DOWNLOAD_TIMEOUT_SECONDS, 2 * manifest.seconds)
