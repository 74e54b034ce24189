seed: 3
epochs: 2
max_steps: -1
augments: true
stream: false
form: usual
card: false
mixed: null
runner:
  checkpoint: {monitor: eval_loss, every_steps: 2}
  device: {threads: 1}
  diagnostics: {enabled: false}
