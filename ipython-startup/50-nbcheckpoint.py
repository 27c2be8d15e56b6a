# Loads nbcheckpoint in a new kernel if NBCHECKPOINT_AUTOCACHE is on.
#
# IPython runs this file in the user's namespace, so it binds no name.

if __import__("os").environ.get("NBCHECKPOINT_AUTOCACHE"):
    __import__("pkgutil").resolve_name("nbcheckpoint.notebook.standby:apply_environment")()
