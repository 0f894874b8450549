"""The ways in which the platform says no. Each becomes an RFC 9457 reply."""

from rvp.core.errors import RvpError


class Refusal(RvpError):
    status: int
    code: str
    retry_after_s: int | None = None


class Unauthenticated(Refusal):
    status, code = 401, "unauthenticated"


class NoFunds(Refusal):
    status, code = 402, "no_funds"


class Forbidden(Refusal):
    status, code = 403, "forbidden"


class OverQuota(Refusal):
    status, code = 403, "over_quota"


class NotFound(Refusal):
    """Also the answer for what belongs to another account, so that its existence stays private."""

    status, code = 404, "not_found"


class Conflict(Refusal):
    status, code = 409, "conflict"


class TooLarge(Refusal):
    status, code = 413, "too_large"


class TooMany(Refusal):
    status, code, retry_after_s = 429, "too_many_requests", 60
