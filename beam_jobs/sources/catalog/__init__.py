"""The catalog: datasets that can be converted by name, such as `cifar10`."""
