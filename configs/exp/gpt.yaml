# @package _global_
entry: experiments.gpt:main
text: null        # a UTF-8 file with blank lines between paragraphs; null: Python's own help topics
steps: 300
eval_every: 100
batch_size: 32    # on all ranks together
microbatches: 4   # so it runs on 1 to 4 ranks, with the same bits
length: 64        # bytes in a row
width: 96
layers: 2
dropout: 0.1
lr: 3e-3
checkpoint: {monitor: val_loss, mode: min}
