"""Finding an input's data files, from globs, manifests and named data sets. Start with listing.py."""
