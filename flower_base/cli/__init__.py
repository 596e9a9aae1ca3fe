"""Shared code of the command-line tools. Heavy modules are imported lazily, so that `--help` loads no NumPy."""
