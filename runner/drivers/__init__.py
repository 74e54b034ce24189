"""What joins the rooms into a run: one driver trains, and another evaluates."""
