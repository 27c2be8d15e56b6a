"""Replication of a local store to a remote.

`sync` is the entry point, and does nothing if no remote is configured. Otherwise it delegates to
the store's `replica`, whose `upload_queue` uploads in the background. `upload` and `download` send
their requests through a `connection` to one of the `backends`. `metadata_cache` holds the local
state of the replication, and `keys` defines the names of the objects in the remote.
"""
