"""`directory.mirror`: a copy of each run in object storage. docs/formats.md describes what lies there."""
