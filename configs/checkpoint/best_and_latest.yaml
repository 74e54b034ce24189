_target_: runner.checkpoint.BestAndLatest
monitor: null        # the logged metric that decides what is best
mode: null           # min or max. null: as the monitor's name says
keep_last: 2
keep_best: 1
every_steps: null    # iterations. With neither of these two, saving takes about 0.5% of the time
every_seconds: null
keep_every: null     # also save every Nth step, and keep it for good
stop_after_seconds: null
frozen: save         # or skip: leave out parameters that never train
on_inexact: refuse   # or continue: a resume that would not be exact goes on, marked *
grace_seconds: 20    # how long a signal waits for the end of an iteration
