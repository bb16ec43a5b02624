"""Reading a run's `config.yml` without letting it run code, as Nerfstudio's own loader would."""

from pathlib import Path

import yaml
from nerfstudio.utils.writer import EventName

from water_core.errors import RunError
from water_core.studio.trainer import SafeTrainerConfig

_TAG_PREFIX = "tag:yaml.org,2002:python/"
_ALLOWED_TAGS = frozenset(_TAG_PREFIX + tag for tag in Path(__file__).with_name("config_tags.txt").read_text().split())
"""All that any release has stored in a `config.yml`. Add to the file, but never remove a line."""


class _Loader(yaml.Loader):
    """Its `getattr` returns only a member of `EventName`, which some Python releases store by name."""

    def construct_event(self, node: yaml.SequenceNode) -> EventName:
        return EventName[self.construct_sequence(node)[1]]


_Loader.add_constructor(f"{_TAG_PREFIX}object/apply:builtins.getattr", _Loader.construct_event)


def read_config(path: Path) -> SafeTrainerConfig:
    remedy = "give the directory of a bathyfacto run, or its config.yml"
    try:
        text = path.read_text("utf8")
        tags = {tag for event in yaml.parse(text, yaml.SafeLoader) if (tag := getattr(event, "tag", None))}
        if unknown_tags := tags - _ALLOWED_TAGS:
            raise RunError(path, f"names {min(unknown_tags).rpartition(':')[2]}, which no bathyfacto run does", remedy)
        config = yaml.load(text, _Loader)
    except (OSError, ValueError, LookupError, yaml.YAMLError) as error:
        raise RunError(path, "is missing or unreadable", remedy) from error
    if not isinstance(config, SafeTrainerConfig):
        raise RunError(path, "is not a run's configuration", remedy)
    return config
