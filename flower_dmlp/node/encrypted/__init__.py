"""The encrypted mode on a node: the label holder, and the passive parties, which never see its labels."""
