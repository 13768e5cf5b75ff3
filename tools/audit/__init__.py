"""The audits: functions that read a plan and return data, or write a file. None of them prints.

Each command that looks into a plan has a module or a package here: info, show, locate, diff, verify, report
and export. Start with show.py. record_columns.py reads the stored columns that show, locate and export give,
tables.py writes Parquet, and xtuner.py XTuner's packs. padding.py adds a note to `info`, and runs.py turns
masks into ranges.
folding.py gives a group of sources one line, in the summary, the report and `diff`.
"""
