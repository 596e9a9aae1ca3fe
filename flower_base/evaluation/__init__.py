"""Metrics, calibration, Shapley values and reports."""
