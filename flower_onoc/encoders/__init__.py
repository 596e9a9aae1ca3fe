"""Encoders: fixed, public maps from samples to feature vectors, which all nodes share."""
