"""Transfer learning on the flowers dataset: `make convert DATASET=flowers`, then `make train`."""

import argparse
import sys

import keras

import readers


def build_pretrained_model(input_shape: tuple[int, ...], class_count: int, weights: str) -> keras.Model:
    """Returns a new classification head on a frozen MobileNetV2."""
    backbone = keras.applications.MobileNetV2(input_shape, include_top=False, weights=weights, pooling="avg")
    backbone.trainable = False
    return keras.Sequential([backbone, keras.layers.Dropout(0.2), keras.layers.Dense(class_count)])


def build_small_model(input_shape: tuple[int, ...], class_count: int) -> keras.Model:
    layers = [keras.Input(input_shape), keras.layers.AveragePooling2D(2)]
    for filter_count in (24, 48, 96):
        layers.append(keras.layers.Conv2D(filter_count, 3, padding="same", activation="relu"))
        layers.append(keras.layers.MaxPooling2D())
    return keras.Sequential([*layers, keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(class_count)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, help="default: 5 with MobileNetV2, 15 with the small network")
    parser.add_argument("--weights", default="imagenet", help="a file of MobileNetV2 weights, or none")
    options = parser.parse_args()

    keras.utils.set_random_seed(0)
    info = readers.info("flowers")
    train = readers.flowers(scale="signed", augment=["crop", "flip"])
    validation = readers.flowers("validation", scale="signed")

    model = build_small_model(info.largest_shape, len(info.classes))
    default_epochs = 15
    if options.weights != "none":
        try:
            model = build_pretrained_model(info.largest_shape, len(info.classes), options.weights)
            default_epochs = 5
        except Exception as error:  # Keras raises a bare Exception when its download fails
            print(f"Could not load the MobileNetV2 weights ({error}). Training a small network instead.")

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(2e-3), loss, metrics=["accuracy"])
    epochs = options.epochs or default_epochs
    history = model.fit(train, validation_data=validation, epochs=epochs, shuffle=False, verbose=2)
    print(f"Validation accuracy: {history.history['val_accuracy'][-1]:.3f}")


if __name__ == "__main__":
    try:
        main()
    except (readers.DatasetError, readers.UsageError) as error:
        sys.exit(str(error))
