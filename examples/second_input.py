"""Trains a classifier on two inputs: the image, and a numeric column that `tfshard convert --columns` stored."""

import argparse

import keras
import numpy as np
from keras import layers, ops

import readers


def build_classifier(channel_count: int, class_count: int, column_name: str, train_values: np.ndarray) -> keras.Model:
    """Returns a model that standardizes the column with the statistics of `train_values`.

    A missing value is NaN, and is imputed with the mean.
    """
    image = keras.Input((None, None, channel_count), name="image")
    feature_map = image
    for filter_count in (16, 32, 64):
        feature_map = layers.Conv2D(filter_count, 3, strides=2, padding="same", activation="relu")(feature_map)
    image_features = layers.GlobalAveragePooling2D()(feature_map)

    column = keras.Input((1,), name=column_name)
    mean = float(np.nanmean(train_values))
    standard_deviation = float(np.nanstd(train_values) or 1)
    standardized_column = ops.nan_to_num((column - mean) / standard_deviation)

    features = layers.Concatenate()([image_features, standardized_column])
    logits = layers.Dense(class_count)(layers.Dense(32, activation="relu")(features))
    return keras.Model({"image": image, column_name: column}, logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("column")
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--epochs", type=int, default=15)
    options = parser.parse_args()

    keras.utils.set_random_seed(0)
    info = readers.info(options.dataset)
    train = readers.load(options.dataset, "train", size=options.size, scale="signed", inputs=[options.column])
    validation = readers.load(options.dataset, "validation", size=options.size, scale="signed", inputs=[options.column])
    train_values = np.concatenate([inputs[options.column] for inputs, _ in train])

    model = build_classifier(info.largest_shape[2], len(info.classes), options.column, train_values)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(5e-3), loss, metrics=["accuracy"])
    model.fit(train, epochs=options.epochs, shuffle=False, verbose=2)
    metrics = model.evaluate(validation, verbose=0, return_dict=True)
    print(f"Validation accuracy: {metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main()
