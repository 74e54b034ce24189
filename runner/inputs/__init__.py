"""What a run has read besides its own code: data, code from elsewhere, and packages. Imports no torch."""
