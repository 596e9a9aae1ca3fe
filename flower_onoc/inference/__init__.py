"""The querier, which holds the probes and predicts from the nodes' errors: a server, or a node with test data."""
