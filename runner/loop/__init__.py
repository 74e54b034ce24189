"""The experiment's loops. At each boundary they ask a driver what to do, and do no I/O themselves."""
