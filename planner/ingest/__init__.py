"""Ingest turns each data file into a shard in the store. No later step reads a record.

Start with run.py, which takes one file through these steps, and many files at once:

1. file_access.py identifies the file's bytes, and downloads them if they are needed.
2. record_files.py or token_files.py specifies the shard. recipe.py says how records become tokens,
   from the columns that recognition.py finds.
3. shard_keys.py names the shard, and finds it in the store or has it made. versions.py is part of the key.
4. To make it, record_files.py passes the records through preprocess/ and encoders/.
5. columns/ stores the file's columns in that same pass, or in one of its own if the shard was there.

job.py has the types that these steps share, and ingested_file.py their result. resources.py loads the
tokenizer and templates. workers.py and memory_budget.py bound threads and memory. cluster.py runs the same
steps on other machines.
"""
