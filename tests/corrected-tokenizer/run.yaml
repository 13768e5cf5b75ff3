# The first release made plan/, store/ and run.lock of this. Never make them again with a later one.
seq_len: 24
global_batch_size: 2
store: store
tokenizer: tok
sources:
  text: data/text.jsonl
  answers: data/answers.jsonl
