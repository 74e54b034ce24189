"""`directory.mirror`: a copy of each run in object storage. docs/reference/formats.md describes what lies there."""
