"""Python types as constraints."""

from typing import Any

from bytegate_grammars.errors import GenerationError
from bytegate_grammars.schema import JsonConstraint


class TypeConstraint(JsonConstraint):
    def __init__(self, annotation: Any) -> None:
        import inspect

        from pydantic import TypeAdapter
        from typing_extensions import NotRequired, TypedDict

        self.annotation = annotation
        if inspect.isroutine(annotation):
            parameters = inspect.signature(annotation, eval_str=True).parameters.values()
            fields = {p.name: p.annotation if p.default is p.empty else NotRequired[p.annotation] for p in parameters}
            annotation = TypedDict(annotation.__name__, fields)
        self._adapter = TypeAdapter(annotation)
        super().__init__(self._adapter.json_schema())

    def __reduce__(self) -> Any:
        return TypeConstraint, (self.annotation,)

    def parse(self, text: str) -> Any:
        super().parse(text)
        try:
            return self._adapter.validate_json(text)
        except ValueError as error:
            raise GenerationError(str(error), text) from error
