_target_: runner.directory.Hashed
root: runs
ignore: []    # keys that are no part of a run's identity
assume: null  # for a new key, the value that earlier runs are taken to have had
