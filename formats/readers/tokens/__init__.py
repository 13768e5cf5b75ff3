"""Files of bare token ids, which training maps in place. Start with megatron.py."""
