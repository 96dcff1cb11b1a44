"""The crash campaign. `python -m chaos --help` says how to run it."""
