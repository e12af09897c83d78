"""Sources of images. A source scans its samples and reads their images; `detection` selects one for a path."""
