"""Any graph of objects: what each is made of, what has changed in it, and that change as plain data."""
