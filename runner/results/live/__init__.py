"""Runs while they train: for `watch`, a sweep's display and the report."""
