"""The server side of any method: authenticating nodes, and running a job on them."""
