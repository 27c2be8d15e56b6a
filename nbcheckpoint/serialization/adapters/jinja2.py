"""The adapter for Jinja templates."""

from typing import Any

from nbcheckpoint.serialization.adapter import Adapter, AttributeAdapter
from nbcheckpoint.serialization.pickle_protocol import Reduction


class TemplateAdapter(AttributeAdapter):
    """An adapter that bypasses `Template.__new__`, which needs a source that is not kept."""

    def get_reduction(self, obj: Any) -> Reduction:
        return super().get_reduction(obj)._replace(constructor=object.__new__)


ADAPTERS: dict[str, Adapter] = {"jinja2.Template": TemplateAdapter()}
