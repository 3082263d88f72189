import pytest
import trainers


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A small pretrained model's folder."""
    return trainers.gpt2(str(tmp_path_factory.mktemp("gpt2")))
