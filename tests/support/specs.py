from collections import OrderedDict

from flytekit.configuration import ImageConfig, SerializationSettings
from flytekit.tools.translator import get_serializable

SETTINGS = SerializationSettings(ImageConfig.auto(img_name="example.com/train:1"), "project", "domain", "v1")


def serialize(entity, entities=None):
    """The template that Flyte's backend would be sent."""
    return get_serializable(OrderedDict() if entities is None else entities, SETTINGS, entity).template.to_flyte_idl()
