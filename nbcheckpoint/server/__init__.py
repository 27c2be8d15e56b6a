"""The Jupyter server extension, which gives the sidebar access to the store without a kernel."""
