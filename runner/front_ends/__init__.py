"""The two ways to start a run, `python -m runner` and `@runner.main`. Each has Hydra compose a `RunSpec`."""
