"""The `flower-onoc` command line. Heavy modules are imported inside the commands, so `--help` starts quickly."""
