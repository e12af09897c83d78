"""Trains a small U-Net on a semantic segmentation dataset that has a validation split."""

import argparse

import keras
from keras import layers

import readers

IGNORE_INDEX = 255  # the mask value of padding and of unlabelled pixels


def build_unet(channel_count: int, class_count: int) -> keras.Model:
    image = keras.Input((None, None, channel_count))
    features = image
    skip_connections = []
    for filter_count in (16, 32):
        features = layers.Conv2D(filter_count, 3, padding="same", activation="relu")(features)
        skip_connections.append(features)
        features = layers.MaxPooling2D()(features)
    features = layers.Conv2D(64, 3, padding="same", activation="relu")(features)
    for skip_connection in reversed(skip_connections):
        features = layers.Concatenate()([layers.UpSampling2D()(features), skip_connection])
        features = layers.Conv2D(skip_connection.shape[-1], 3, padding="same", activation="relu")(features)
    logits = layers.Conv2D(class_count, 1)(features)
    return keras.Model(image, logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--size", type=int, default=128, help="input size in pixels, a multiple of 4")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()

    keras.utils.set_random_seed(0)
    info = readers.info(options.dataset)
    train = readers.load(options.dataset, size=options.size, scale="signed", augment=["crop", "flip"], batch_size=8)
    validation = readers.load(options.dataset, "validation", size=options.size, scale="signed")

    model = build_unet(info.largest_shape[2], len(info.classes))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=IGNORE_INDEX)
    mean_iou = keras.metrics.MeanIoU(len(info.classes), "iou", ignore_class=IGNORE_INDEX, sparse_y_pred=False)
    model.compile(keras.optimizers.Adam(3e-3), loss, metrics=[mean_iou])
    model.fit(train, epochs=options.epochs, shuffle=False, verbose=2)
    metrics = model.evaluate(validation, verbose=0, return_dict=True)
    print(f"Validation mean IoU: {metrics['iou']:.3f}")


if __name__ == "__main__":
    main()
