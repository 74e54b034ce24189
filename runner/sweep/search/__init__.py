"""`search`: trials are paused at rungs, and the best third go on. The run folders are its only state."""
