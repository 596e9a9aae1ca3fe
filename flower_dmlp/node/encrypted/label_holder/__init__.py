"""The label holder, which drives the encrypted mode. Start with `training_handler` and `learner`."""
