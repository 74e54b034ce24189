"""What looks at a run and changes nothing: progress, warnings and guards."""
