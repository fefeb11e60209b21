"""Classes that users and our own modules both handle, and of which users are promised only a part."""

from typing import ClassVar


class Facade:
    """`__all__` names the public members. `dir`, and so completion, shows only those; the rest may change."""

    __all__: ClassVar[tuple[str, ...]]
    __slots__ = ()

    def __dir__(self) -> list[str]:
        return list(self.__all__)
