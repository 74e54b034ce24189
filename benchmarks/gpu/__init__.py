"""`make test-gpu`: what only a card can show, as one table."""
