"""The commands that manage a store, shared by the magic, the shell, the server and the panel."""
