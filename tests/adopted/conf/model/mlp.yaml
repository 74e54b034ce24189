_target_: shapes.nets.Mlp
half: 4
