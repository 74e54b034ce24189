_target_: runner.checkpoint.SingleFile
