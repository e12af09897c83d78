"""Decides the split, fold and shard of every sample, and what an update keeps of the previous dataset."""
