"""A lower bound for a conversion's time: tfshard's codecs, checksums and flushes in a bare loop on all cores.

    python limit.py resize|keep|cifar SOURCE OUTPUT [SIZE]

It has no Beam, no planning, no `tf.train.Example` and no metadata.
"""

import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cykooz_resizer as simd
import numpy as np
import simplejpeg
import xxhash
from fastcrc.crc32 import iscsi

SHARD_COUNT = 8
IMAGES_PER_WRITEBACK = 256


def resize_jpeg(data, size, resizer):
    height, width, *_ = simplejpeg.decode_jpeg_header(data)
    # The largest DCT scaling that keeps twice the target size. tfshard's own margin is a little wider.
    scale = max(factor for factor in (1, 2, 4, 8) if factor == 1 or min(height, width) >= 2 * size * factor)
    pixels = simplejpeg.decode_jpeg(data, min_height=math.ceil(height / scale), min_width=math.ceil(width / scale))
    source = simd.ImageData(pixels.shape[1], pixels.shape[0], simd.PixelType.U8x3, pixels.tobytes())
    target = simd.ImageData(size, size, simd.PixelType.U8x3)
    resizer.resize(source, target, simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.bilinear), False))
    resized_pixels = np.frombuffer(target.get_buffer(), np.uint8).reshape(size, size, 3)
    return simplejpeg.encode_jpeg(resized_pixels, 95, "RGB", "444")


def process_images(job, paths, size):
    """Yields the bytes that a record would store for each image in `paths`."""
    resizer = simd.Resizer()
    for path in paths:
        data = path.read_bytes()
        if job == "cifar":
            planes = np.frombuffer(data, np.uint8).reshape(-1, 3073)[:, 1:].reshape(-1, 3, 1024)
            yield from map(bytes, np.stack(planes.transpose(1, 0, 2), axis=-1))
        elif job == "resize":
            yield resize_jpeg(data, size, resizer)
        else:
            # The cheapest decode that validates the whole file.
            simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, min_factor=8)
            yield data


def write_shard(shard_path, job, paths, size):
    shard_hash = xxhash.xxh3_64()
    with open(shard_path, "wb", buffering=1 << 20) as file:
        for count, image in enumerate(process_images(job, paths, size), 1):
            file.write(image)
            file.write(iscsi(image).to_bytes(4))
            shard_hash.update(image)
            if count % IMAGES_PER_WRITEBACK == 0:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.flush()
        os.fsync(file.fileno())


def main(job, source, output, size="0"):
    os.makedirs(output)
    paths = sorted(Path(source).glob("*.bin" if job == "cifar" else "*/*"))
    paths_per_shard = math.ceil(len(paths) / SHARD_COUNT)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
        futures = [
            executor.submit(write_shard, f"{output}/{start}", job, paths[start : start + paths_per_shard], int(size))
            for start in range(0, len(paths), paths_per_shard)
        ]
    for future in futures:
        future.result()


if __name__ == "__main__":
    main(*sys.argv[1:])
