"""Adapters that validate options and submit a job to a Beam runner: local, Flink, Dataflow or any other."""
