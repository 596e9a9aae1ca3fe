"""A node's side of gossip mode. `training_handler` and `prediction_handler` handle the server's requests."""
