"""Libraries for some tests, each in a folder to put first on the path. As a script it gets those of `make test`."""

import subprocess
import sys
from pathlib import Path

DATASETS, KERNELS = "datasets==4.4.*", "kernels==0.11.*"
"""The installed ones do not work with these releases."""
OLDEST = {
    "transformers-4.57": ["transformers==4.57.1", "huggingface_hub==0.36.*", "tokenizers==0.22.*", DATASETS],
    "pytorch_lightning-2.5": ["pytorch-lightning==2.5.0.post0"],
}
BETWEEN = {
    # Its loop has a method for an epoch since 5.3, and counts a resumed run's steps since 5.17.
    "transformers-5.0": ["transformers==5.0.0", "huggingface_hub==1.*", "tokenizers==0.22.*", DATASETS, KERNELS],
    "transformers-5.3": ["transformers==5.3.0", "huggingface_hub==1.*", "tokenizers==0.22.*", DATASETS, KERNELS],
    "transformers-5.16": ["transformers==5.16.1", "huggingface_hub==1.*", "tokenizers==0.23.*", DATASETS],
    "lightning-2.5.0": ["lightning==2.5.0.post0"],
    "lightning-2.5.6": ["lightning==2.5.6"],
    "pytorch_lightning-2.6": ["pytorch-lightning==2.6.0"],
}
APART = {
    # Where it is installed, Accelerate imports it for every model that it unwraps, which takes seconds.
    "deepspeed": ["deepspeed==0.20.4", "einops", "hjson", "py-cpuinfo"],
}


def install(name):
    """Gives the folder. The plugin takes only what is under a `site-packages` for a library."""
    folder = Path(sys.prefix, "versions", name, "site-packages")
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", folder]
        subprocess.run([*pip, *(OLDEST | BETWEEN | APART)[name]], check=True)
    return folder


if __name__ == "__main__":
    for each in OLDEST | APART:
        install(each)
