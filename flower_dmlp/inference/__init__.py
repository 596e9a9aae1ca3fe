"""Inference by a querier: a coordinator that also runs a party's node, and so may read what that node knows."""
