"""Object detection annotations, with one parser module for each file format."""
