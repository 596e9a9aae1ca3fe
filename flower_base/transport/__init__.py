"""The transports between the server and the nodes, and the adapters that run a job as a Flower strategy.

A `*_server` module is the server's end of a transport, and a `*_client` module or `client_app` is the node's end.
"""
