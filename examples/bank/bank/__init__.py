"""DMLP between a bank and its partners."""
