_target_: runner.directory.Named
root: runs
mirror: null  # s3://bucket/path, gs://, az:// or a path, which keeps a copy of each run
ignore: []    # keys that are no part of a run's identity
assume: null  # for a new key, the value that earlier runs are taken to have had
