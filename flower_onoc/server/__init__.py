"""ON-OC's server, which coordinates training, prediction, evaluation and serving."""
