"""DMLP's networks, losses and optimizers. Only `torch_network` imports torch, and it is imported on demand."""
