"""Limits on a federation. This module imports nothing, so the commands can use it without slowing `--help`."""

MAX_NODES = 1_000
MAX_MESSAGE_BYTES = 512 * 2**20
NODE_NAME_PATTERN = r"^\w[\w.\-]{0,63}$"
