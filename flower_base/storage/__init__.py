"""Persistent state: the store, pinned keys, the audit log and query budgets."""
