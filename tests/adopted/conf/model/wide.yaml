_target_: shapes.nets.Mlp
half: 8
dropout: 0.3
