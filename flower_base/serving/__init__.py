"""The HTTP prediction service, which keeps a model loaded on its nodes."""
