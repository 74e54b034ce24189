"""This process among others: its rank, and the signals that stop it."""
