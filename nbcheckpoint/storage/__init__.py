"""The local store: checkpoints, marks, journals and packs on disk, and their retention.

This package runs no stored code, and knows of a remote only through `store.StoreListener`.
`docs/format.md` describes the files.
"""
