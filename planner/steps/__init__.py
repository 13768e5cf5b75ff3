"""Ordering, packing, mixing and balancing: the catalog becomes steps. Start with run.py.

run             joins the parts below, stage after stage
order           which record a source draws at each position of an epoch
packing/        a window of records becomes rows
windows         order, a stage's filter and pack, for one window of a source
source_stream   a source's windows, as an endless stream of rows that can go back
shares/         which source gives the next row, and what each is owed
mix             the streams' rows become the steps of a stage
weights         a stage's mix becomes a weight for each source
stages          a stage's batch sizes
skip            takes the steps of `skip_steps` out of the run
balance/        arranges rows so that ranks take equal time: within a step, or in groups of like cost
batch_columns   the values of the columns that batches carry, for each slice
finalize        steps become the plan's arrays, with digests and checksums
token_accounts  where each source's tokens went
memory_bound    the most memory that all this can take
"""
