"""Clients for the storage services that can be a remote.

To add a service, subclass `base.Backend` in a new module and add it to `registry.BACKENDS`.
"""
