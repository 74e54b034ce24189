defaults:
  - hydra_settings
  - _self_
  - directory: hashed
  - snapshot: project
  - seeding: exact
  - device: auto
  - loader: seeded
  - checkpoint: best_and_latest
  - checkpoint/storage: single_file
  - logger: console

name: null                  # null: the experiment's name
entry: runner.trainer:main
seed: 0                     # null: draw one, and record it
resume: null                # PATH, latest, true or false
overwrite: false
code: null                  # saved or current, for a run whose code has changed
init_from: null             # a run or a state-dict file to take weights from
diagnostics:
  enabled: true
  interval: 5               # seconds between rows of system.jsonl
  on_nan: warn              # or stop
  hang_seconds: null        # end a run that has not moved for this long
