"""`load` and its shortcuts for the catalog datasets. TensorFlow is imported only after the options are validated."""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate

from readers.dataset import Dataset, DatasetLocation
from readers.decoding import PixelScaling, Scale
from readers.options import LoadOptions
from readers.split_spec import includes_train, select_records
from readers.targets import BoxFormat
from schemas.images.limits import DEFAULT_BATCH_SIZE
from schemas.images.options import ImageOptions, parse_size

if TYPE_CHECKING:
    import tensorflow as tf


def load(
    dataset: DatasetLocation,
    split: str = "train",
    *,
    fold: int | None = None,
    batch_size: int | None = DEFAULT_BATCH_SIZE,
    shuffle: bool | None = None,
    seed: int | None = None,
    start_epoch: int = 0,
    size: int | str | tuple[int, int] | None = None,
    fit: str = "stretch",
    augment: Sequence[str] | None = (),
    scale: Scale = "unit",
    ragged: bool = False,
    drop_remainder: bool = False,
    repeat: int | bool = False,
    label_mode: str | None = "int",
    box_format: str | None = None,
    inputs: Sequence[str] = (),
    extras: Sequence[str] = (),
    transform: Callable[..., Any] | None = None,
    shard: tuple[int, int] | None = None,
    equal_steps: bool = False,
    cache: bool | None = None,
) -> "tf.data.Dataset":  # noqa: UP037 (inspect.signature must work without TensorFlow)
    """Returns a `tf.data.Dataset` of (images, targets). Each iteration is one epoch and yields every record once.

    Args:
        dataset: A name, "NAME:VERSION" or a path.
        split: "train", "validation" or "val", "test", a slice such as "train[:10%]", or several joined by "+".
        fold: For k-fold cross-validation: "validation" is then this fold, and "train" is the other folds.
        batch_size: None yields single records. Images of varying size are padded with black to the largest in their
            batch.
        shuffle: By default, True if `split` includes train.
        seed: Determines the order and the augmentation of every epoch. By default 0, so that all processes agree.
        start_epoch: The index of the first epoch, for resuming an interrupted run.
        size: Resizes images to N or (height, width), as `tfshard convert` does.
        fit: How `size` treats the aspect ratio: "stretch", "crop", "pad" (letterbox) or "shorter".
        augment: Any of "crop", a random resized crop to `size`, and "flip", a random horizontal flip.
        scale: "unit" is float32 in [0, 1], and "signed" in [-1, 1]. (low, high) maps that window to [0, 1]. None
            keeps the stored values.
        ragged: Batches images of varying size as ragged tensors, without padding.
        drop_remainder: Drops the last batch of an epoch if it is incomplete.
        repeat: A number of epochs, or True to repeat indefinitely.
        label_mode: "int", "one_hot", "binary" for float32 of shape (1,), or None for images only. Targets other than
            a single label accept only the default and None.
        box_format: One of Keras's bounding box formats. By default "xyxy", in pixels of the returned image.
        inputs: Columns that are model inputs. Each element then starts with {"image": images, column: values, ...}.
        extras: Any of "id", "height", "width" and the dataset's columns. Each element then ends with a dict of them.
        transform: A TensorFlow function of one scaled image, applied again in each epoch. If it has a required `seed`
            parameter, it gets a stateless seed for each record and epoch. With masks or boxes, it takes and returns
            (image, target).
        shard: (index, count) selects that worker's part of the records.
        equal_steps: Gives every part of `shard` the same number of batches.
        cache: Whether to keep decoded images of uniform size in memory. By default, True if they fit in 1 GiB.
    """
    opened_dataset = Dataset.open(dataset)
    slices = select_records(opened_dataset, split, fold)
    resize_options = ImageOptions(parse_size(size), fit)  # validates the combination of `size` and `fit`
    options = LoadOptions(
        batch_size=batch_size,
        shuffle=includes_train(split) if shuffle is None else bool(shuffle),
        seed=0 if seed is None else seed,
        start_epoch=start_epoch,
        size=resize_options.size,
        fit=resize_options.fit,
        augment=_to_name_list(augment),
        scaling=PixelScaling.from_manifest(opened_dataset.manifest, scale),
        ragged=ragged,
        drop_remainder=bool(drop_remainder),
        epoch_count=_to_epoch_count(repeat),
        label_mode=label_mode,
        box_format=None if box_format is None else BoxFormat(str(box_format).lower()),
        inputs=_to_name_list(inputs),
        extras=_to_name_list(extras),
        transform=transform,
        cache=cache,
        shard=shard,
        equal_steps=equal_steps,
    )
    options.check_values(opened_dataset.manifest, {shard_slice.shard.split for shard_slice in slices})

    from readers.tfdata import pipeline

    return pipeline.build_dataset(opened_dataset, options.select_worker_records(slices), options)


def _to_name_list(names: Sequence[str] | None) -> list[str]:
    """A single string counts as one name."""
    return [names] if isinstance(names, str) else list(names or ())


def _to_epoch_count(repeat: int | bool) -> int | None:
    if isinstance(repeat, bool):
        return None if repeat else 1
    return repeat


def _bind_dataset_name[**Parameters, Result](
    loader: Callable[Concatenate[str, Parameters], Result], name: str
) -> Callable[Parameters, Result]:
    """Like `functools.partial(loader, name)`, but editors, type checkers and `help` see the remaining parameters."""

    def load_dataset(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        return loader(name, *arguments, **options)

    signature = inspect.signature(loader)
    _, *remaining_parameters = signature.parameters.values()
    load_dataset.__signature__ = signature.replace(parameters=remaining_parameters)  # type: ignore[attr-defined]
    load_dataset.__name__ = load_dataset.__qualname__ = name
    load_dataset.__doc__ = f"`load({name!r}, ...)`. {loader.__doc__}"
    return load_dataset


flowers = _bind_dataset_name(load, "flowers")
cifar10 = _bind_dataset_name(load, "cifar10")
cifar100 = _bind_dataset_name(load, "cifar100")
mnist = _bind_dataset_name(load, "mnist")
fashion_mnist = _bind_dataset_name(load, "fashion_mnist")
sample = _bind_dataset_name(load, "sample")
