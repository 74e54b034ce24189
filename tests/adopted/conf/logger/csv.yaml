every: 1
