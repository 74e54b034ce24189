"""The same bits on any number of ranks: a step is a fixed set of microbatches, summed in one fixed order."""
