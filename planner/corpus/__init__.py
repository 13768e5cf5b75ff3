"""The corpus: the ingested files and the settings that planning starts from.

Start with corpus.py, which makes a corpus by ingest or from a lock. from_plan.py makes one from an old plan.

- ingest_again.py ingests an old plan's files from its own settings, when its store is not at hand.
- lock.py writes a lock and from_lock.py reads it. lock_file.py has its format, and lock_settings.py what it
  records of the config.
- needs.py lists what a plan or a lock needs of the store.
- past.py lets a run in flight keep its files when the rules that choose them are corrected.
- exclude.py, holdout.py and layout.py work out those settings for the corpus's files.
- recorded_settings.py gives the settings that plan.json holds, and setting_changes.py compares settings.
"""
