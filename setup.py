"""The package, its command and its dependencies. Tool settings are in pyproject.toml."""

import re
from pathlib import Path

from setuptools import find_packages, setup

(RELEASE,) = re.findall(r'RELEASE = "(.+?)"', Path(__file__).with_name("schemas").joinpath("naming.py").read_text())
EXTRAS = {
    "heic": ["pillow-heif>=1.10"],
    "s3": ["boto3>=1.45"],
    "gcs": ["google-cloud-storage>=3.18"],
    "dataflow": ["apache-beam[gcp]"],
}
EXTRAS["test"] = [
    *(requirement for extra in EXTRAS.values() for requirement in extra),
    "flask",
    "flask-cors",
    "gcp-storage-emulator",
    "grain",
    "hypothesis",
    "jax",
    "moto[s3]",
    "mypy",
    "openpyxl",
    "pip",
    "py-spy",
    "pytest",
    "pytest-xdist",
    "ruff",
    "scipy",  # Keras needs it on JAX, whose newest release does not bring it
    "setuptools>=70.1",
    "tensorflow-datasets>=4.9.10",
    "uv",
]

setup(
    name="tfshard",
    version=RELEASE,
    description="Turn image directories, CIFAR records and NumPy arrays into sharded TFRecords, and read them back",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires="==3.14.*",  # TensorFlow and Beam have no build for 3.15
    packages=find_packages(include=["beam_jobs*", "readers*", "schemas*"]),
    package_data={"": ["py.typed", "*.css", "*.html"]},
    entry_points={"console_scripts": ["tfshard = beam_jobs.cli.main:main"]},
    install_requires=[
        "apache-beam>=2.79",
        "tensorflow>=2.22",
        "numpy>=2.5",
        "pillow>=13.1",
        "protobuf>=6.33",  # Beam's gcp extra does not accept 7
        # Has no wheel for Linux on Arm, where Pillow resizes instead.
        "cykooz.resizer>=4.0; sys_platform != 'linux' or platform_machine == 'x86_64'",
        "imagecodecs>=2027.1.1",
        "jinja2>=3.1",
        "loky>=3.7",
        "psutil>=7.2",  # without it, loky needs the pgrep command to kill its workers
        "msgspec>=0.23",
        "fastcrc>=0.5",
        "python-calamine>=0.12",
        "pyyaml>=6.0",
        "simplejpeg>=1.10",
        "tqdm>=4.70",
        "xxhash>=4.1",
    ],
    extras_require=EXTRAS,
)
