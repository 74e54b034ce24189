"""Streams that are split into lanes, which any number of workers and ranks read in one order."""
