"""The checksum that the manifest, the shards and the ledgers store: XXH3-64 as hexadecimal digits."""

import xxhash

CHECKSUM_DIGITS = 16
Checksum = xxhash.xxh3_64  # the incremental form of `compute_checksum`: call `update`, then `hexdigest`


def compute_checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)
