"""Readers for tables, images and arrays, a safe CSV writer, and the test for missing-rate drift."""
