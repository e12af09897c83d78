"""The output directory: staging, shard checkpoints, the commit protocol, and the rules on what a run may replace."""
