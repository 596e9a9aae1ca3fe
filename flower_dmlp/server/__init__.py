"""The server side of DMLP: it coordinates training and prediction, and relays the nodes' encrypted messages."""
