"""The commands: their flags, and what they print. Each command's module has a click `command`.

audit/ has those that look into a plan. Start with audit/info.py, the shortest. options.py and
config_options.py have the flags that commands share, and terminal.py and summary.py the printing.
"""
