from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="flytekitplugins-elastic",
    version="0.1.0",
    description="Distributed PyTorch tasks for Flyte that start fast and outlive faults",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10,<3.13",
    packages=find_packages(include=["flytekitplugins_elastic*"]),
    package_data={"flytekitplugins_elastic": ["py.typed"]},
    install_requires=[
        "click>=8.1",
        "cloudpickle>=3",
        "cryptography>=42",
        "etcd-sdk-python>=0.0.7,<0.1",
        "flytekit>=1.16.31,<1.17",
        "fsspec>=2025.3",
        "kubernetes>=30",
        "msgspec>=0.19",
        "numpy>=1.26",
        "nvidia-ml-py>=12",
        "packaging>=22",
        "psutil>=6.0",
        "safetensors>=0.4",
        "torch>=2.9,<2.15",
        "xxhash>=3.4",
    ],
    extras_require={
        "examples": ["scikit-learn"],
        "flyte2": ["flyte>=2.12,<2.13"],
        "lightning": ["lightning>=2.5"],
        "pytorch-lightning": ["pytorch-lightning>=2.5"],
        "transformers": ["transformers[torch]>=4.57,<6"],
    },
    entry_points={
        "console_scripts": ["flyte-elastic = flytekitplugins_elastic.cli:main"],
        "flytekit.plugins": ["elastic = flytekitplugins_elastic.sigterm"],
        "fsspec.specs": ["elastic-agent = flytekitplugins_elastic.checkpoint.client.filesystem:AgentFileSystem"],
        "torchrun.handlers": ["etcd-v3 = flytekitplugins_elastic.torchrun:etcd_v3"],
    },
    classifiers=[
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3.10",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.12",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
