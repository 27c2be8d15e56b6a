"""The adapter for the properties of an openpyxl workbook."""

from typing import Any

from nbcheckpoint.serialization.adapter import Adapter, ChangeToken, ObjectDescription


class PropertiesAdapter(Adapter):
    """An adapter that does not key a new workbook by the time of its creation."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        # Only the clock gives two equal times with microseconds. A file has whole seconds.
        if not (obj.created and obj.created.microsecond and obj.created == obj.modified):
            return super().describe_object(obj)
        attributes = dict(sorted(vars(obj).items())) | {"created": None, "modified": None}
        return ObjectDescription(attributes, (type(obj), ChangeToken(obj.created)))


ADAPTERS: dict[str, Adapter] = {"openpyxl.DocumentProperties": PropertiesAdapter()}
