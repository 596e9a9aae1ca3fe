"""The command `flower-dmlp`. The commands import heavy modules lazily, so that `--help` loads no NumPy."""
