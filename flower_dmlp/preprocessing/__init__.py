"""Converts a party's raw columns to a network's inputs. Start with `feature_encoder`."""
