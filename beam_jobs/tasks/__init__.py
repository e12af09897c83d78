"""The work of the pipeline's steps, as plain functions that need no Beam."""
