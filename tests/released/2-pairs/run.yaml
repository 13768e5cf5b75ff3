seed: 1
seq_len: 56
global_batch_size: 4
micro_batch_size: 1
mesh: {dp: 2}
tokenizer: bytes
store: store
layout: preference
sources:
  pairs: data/pairs.jsonl
