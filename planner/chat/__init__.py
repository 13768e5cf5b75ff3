"""Conversations and examples become tokens with a mask of targets."""
