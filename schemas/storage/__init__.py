"""File access for local disks and object stores. Other packages use only `files`.

`files` passes URLs to `object_store`, which maps paths to keys. `client` authenticates each request and sends it with
the client in `s3` or `gcs`.
"""
