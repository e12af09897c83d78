"""The features that a record stores besides its image. Each kind subclasses `Feature` and is listed in `registry`."""
