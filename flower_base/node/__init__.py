"""The node side of any method: its identity, its runtime, and adapters for data sets."""
