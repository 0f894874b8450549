"""The small closed vocabularies that every part shares."""

from enum import StrEnum


class Isolation(StrEnum):
    """What runs a job. Members are ordered strongest first."""

    GVISOR = "gvisor"
    CONTAINER = "container"

    def satisfies(self, weakest: "Isolation") -> bool:
        return self is Isolation.GVISOR or weakest is Isolation.CONTAINER


class Network(StrEnum):
    INTERNET = "internet"
    NONE = "none"


class Stream(StrEnum):
    STDOUT = "stdout"
    STDERR = "stderr"


class Role(StrEnum):
    RENTER = "renter"
    PROVIDER = "provider"
    ADMIN = "admin"
