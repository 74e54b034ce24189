"""Datasets with indices, whose batches are each a function of their position."""
