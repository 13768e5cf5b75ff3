# The first release made plan/, store/ and run.lock of this. Never make them again with a later one.
seq_len: 4
global_batch_size: 4
store: store
sources:
  cased: {dataset: data/cased}
  refused: {dataset: data/refused}
  plain: {dataset: data/plain}
  mapped: {files: data/mapped.jsonl, preprocess: "tidy:shift"}
stages:
  - {steps: 4, mix: {cased: 1, refused: 1, plain: 1, mapped: 1}}
