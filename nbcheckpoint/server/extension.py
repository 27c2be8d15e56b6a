"""The entry point for Jupyter's server: it adds the routes and a listener for moved notebooks."""

import gc

from jupyter_server.serverapp import ServerApp
from jupyter_server.utils import url_path_join

from nbcheckpoint.server.contents import ContentsListener
from nbcheckpoint.server.handlers import CONTENTS_LOCK_SETTING, ROUTES


def _load_jupyter_server_extension(app: ServerApp) -> None:
    listener = ContentsListener(app)
    listener.start_listening()
    app.web_app.settings[CONTENTS_LOCK_SETTING] = listener.lock
    base_url = url_path_join(app.web_app.settings["base_url"], "nbcheckpoint")
    routes = [(f"{base_url}/{pattern}", handler) for pattern, handler in ROUTES.items()]
    app.web_app.add_handlers(".*$", routes)
    # Listing a large store triggers full collections, which need not traverse all imported code.
    gc.freeze()
