"""Pinning of other parties' public keys: given in advance, or trusted on first use."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from flower_base.errors import UserError, to_unique_dict
from flower_base.storage.store import Record, Store

_RECORD_NAME = "pins"


def parse_keys(entries: Iterable[str]) -> dict[str, str]:
    """Parse `entries` of the form `NAME=KEY` into hexadecimal public keys by name."""
    pairs = []
    for entry in entries:
        name, _, key = entry.partition("=")
        if not re.fullmatch(r"[0-9a-fA-F]{64}", key):
            raise UserError(f"{entry!r} is not NAME=KEY. KEY is the 64 hexadecimal digits that a node logs at startup.")
        pairs.append((name, key))
    return to_unique_dict(pairs)


def format_trust_remedy(name: str, verifier: str) -> str:
    """Return the sentence that tells how to make `verifier` accept a new key of the node `name`."""
    return (
        f"If the owner of {name} confirms a new key, start {verifier} once with --trust {name}=KEY or, in a Flower "
        "app, with that key in `trust`."
    )


@dataclass
class PinnedKeyStore:
    """The known public keys by node name: `trusted_keys`, and otherwise the first key seen for a name."""

    store: Store = field(default_factory=Store)
    trusted_keys: Mapping[str, str] = field(default_factory=dict)  # Hexadecimal keys by name. They replace stored keys.

    def load_keys(self) -> dict[str, str]:
        """Return the stored hexadecimal keys by name."""
        return self.store.load(_RECORD_NAME).meta if _RECORD_NAME in self.store else {}

    def find_mismatches(self, keys: Mapping[str, bytes]) -> list[str]:
        """Return the names in `keys` for which another key is known."""
        known_keys = self._get_known_keys()
        return [name for name, key in keys.items() if name in known_keys and known_keys[name] != key.hex()]

    def pin_keys(self, keys: Mapping[str, bytes]) -> None:
        """Store those of `keys` whose names are new. The store may be read-only if there are none."""
        known_keys = self._get_known_keys()
        updated_keys = {name: key.hex() for name, key in keys.items()} | known_keys
        if updated_keys == self.load_keys():
            return
        try:
            self.store.save(_RECORD_NAME, Record(updated_keys))
        except OSError:
            if updated_keys != known_keys:
                raise

    def replace_key(self, old_key: bytes, new_key: bytes) -> None:
        """Pin `new_key` for each name that has `old_key`."""
        keys = self.load_keys()
        if names := [name for name, key in keys.items() if key == old_key.hex()]:
            self.store.save(_RECORD_NAME, Record(keys | dict.fromkeys(names, new_key.hex())))

    def _get_known_keys(self) -> dict[str, str]:
        return self.load_keys() | {name: key.lower() for name, key in self.trusted_keys.items()}
