"""Small tools that know nothing of plans: compiling kernels, hashes, threads and checked values."""
