# @package _global_
# The runner makes the run's folder and its log, so Hydra must write nothing of its own.
defaults:
  - _self_
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none
  - override /hydra/launcher: local

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${oc.select:directory.root,runs}/.sweeps/${now:%Y-%m-%d_%H-%M-%S}
    subdir: .
  job:
    name: runner
  callbacks:
    freeze:
      _target_: runner.sweep.freeze.Freeze
  help:
    template: |
      Runs a PyTorch experiment. Stop it at any moment, and repeat the command to go on.

        python -m runner +exp=NAME [key=value ...]      run or resume
        python -m runner -m +exp=NAME lr=1e-3,1e-2      sweep
        python -m runner resume=PATH [key=value ...]    go on with a run's own config and code

      == Commands (each takes --help) ==

        init      write a starter experiment here      report    one HTML page of curves; --serve keeps it current
        ls        list runs                            eval      score a run's checkpoint
        show      one run, or how two differ           verify    prove that an experiment resumes exactly
        compare   rank runs, grouped over seeds        gpus      the cards, their load and claims
        tag       tag a run, or give it a note         export    write a model's weights to a file
        rm        delete runs                          clean     delete checkpoints that are not needed
        search    tune settings, pausing weak trials   rerun     train again from a run's config and code
        plot      mean curves as PDF, SVG or PNG       stop      save and stop runs, or cancel queued ones
        watch     follow runs while they train

      == Config groups (group=option) ==

      $APP_CONFIG_GROUPS
      == Config (key=value) ==

      $CONFIG
      Hydra's own flags: --hydra-help
