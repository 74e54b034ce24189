"""Streams, read in lanes, which any number of workers and ranks give in one order."""
