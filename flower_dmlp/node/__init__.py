"""A DMLP node. `dispatcher` passes each request to the handler of the current job, in `gossip` or `encrypted`."""
