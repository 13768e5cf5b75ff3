"""The commands: their flags, and what they print. Each command's module has a click `command`.

audit/ has those that look into a plan. Start with audit/info.py, the shortest. options.py,
config_options.py and config_or_files.py have the flags and arguments that commands share, and terminal.py,
marked_text.py and summary.py the printing.
"""
