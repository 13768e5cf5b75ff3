seed: 1
seq_len: 24
global_batch_size: 4
micro_batch_size: 1
mesh: {dp: 2}
tokenizer: bytes
store: store
order_version: 2
sources:
  web: {files: data/web.jsonl, where: score > 0, upsample: {score >= 2: 2}, split_by: language}
  chat: {files: data/chat.jsonl, chat_template: chat.jinja, eos: true, split_turns: true}
stages:
  - name: main
    steps: 3
    mix: {web: 1}
    ramp_to: {web/en: 1}
    batch_columns: [id, score]
    exclude: [{column: id, from: takedowns.txt}]
  - {name: tune, epochs: 1, mix: {chat: 1}, seq_len: 64, packing: none, drop_last: false, batch_columns: []}
