"""Sources whose images are arrays: NumPy, idx and CIFAR files."""
