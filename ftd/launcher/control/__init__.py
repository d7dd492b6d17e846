"""The launcher's links to its daemon, to the other launchers and to the store."""
