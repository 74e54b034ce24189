"""What an experiment gives out: running means, metric rows and artifacts."""
