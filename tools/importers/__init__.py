"""Importers: other loaders' settings become configs, and XTuner's order becomes a plan.

from_o41.py, from_foundry.py, from_megatron.py   each has a `translate`. Read from_o41.py first
their_settings.py   the other loader's settings, with a record of which were read
translation.py      the config being written: its notes, its paths and its text
interpolation.py    the `${...}` references of LLM Foundry's YAML
shell.py            the commands of a Megatron launch script
megatron_batches.py Megatron's batch sizes, as stages
xtuner/             XTuner's preset packs

In these modules, "their" is the other loader's and "our" is planfeed's. o41 is o41-training-data.
"""
