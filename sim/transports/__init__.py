"""Launchers for the transports that use other processes, and Flower grids for the stock strategies."""
