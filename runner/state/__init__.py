"""What a checkpoint holds: capturing it from the live objects, and putting it back in place."""
