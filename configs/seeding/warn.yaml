_target_: runner.seeding.Warn
