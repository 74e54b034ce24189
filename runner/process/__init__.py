"""This process among others: its start, its rank, and the signals that stop it."""
