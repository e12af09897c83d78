"""`verify`, which checks a dataset's integrity, and `inspect`, which reports its statistics and near-duplicates."""
