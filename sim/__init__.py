"""Simulations: datasets, baselines, the Flower app, comparisons and benchmarks."""
