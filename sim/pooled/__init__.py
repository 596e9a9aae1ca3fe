"""Centralized baselines: models that are trained on pooled data and send no messages."""
