defaults:
  - schema
  - model: mlp
  - logger: csv
  - device: laptop
  - optional experiment: null
  - _self_

name: shapes
seed: 3
epochs: 4
checkpoint: true
resume: never
optimizer:
  lr: 0.05
  kind: SGD
width: ${twice:${model.half}}
paths:
  data: ${hydra:runtime.cwd}/data
  output: ${hydra:runtime.output_dir}
  plots: ${paths.output}/plots
title: ${name}-${now:%Y%m%d%H%M%S}
owner: ${oc.env:SHAPES_OWNER,nobody}
tags: [a, b]
later: ???
