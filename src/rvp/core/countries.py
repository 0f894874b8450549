"""Countries by their ISO 3166 alpha-2 codes, and the named regions that group them."""

from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType

from rvp.core.errors import InvalidInputError

_CODES = (
    "AD AE AF AG AI AL AM AO AQ AR AS AT AU AW AX AZ BA BB BD BE BF BG BH BI BJ BL BM BN BO BQ BR BS BT BV "
    "BW BY BZ CA CC CD CF CG CH CI CK CL CM CN CO CR CU CV CW CX CY CZ DE DJ DK DM DO DZ EC EE EG EH ER ES "
    "ET FI FJ FK FM FO FR GA GB GD GE GF GG GH GI GL GM GN GP GQ GR GS GT GU GW GY HK HM HN HR HT HU ID IE "
    "IL IM IN IO IQ IR IS IT JE JM JO JP KE KG KH KI KM KN KP KR KW KY KZ LA LB LC LI LK LR LS LT LU LV LY "
    "MA MC MD ME MF MG MH MK ML MM MN MO MP MQ MR MS MT MU MV MW MX MY MZ NA NC NE NF NG NI NL NO NP NR NU "
    "NZ OM PA PE PF PG PH PK PL PM PN PR PS PT PW PY QA RE RO RS RU RW SA SB SC SD SE SG SH SI SJ SK SL SM "
    "SN SO SR SS ST SV SX SY SZ TC TD TF TG TH TJ TK TL TM TN TO TR TT TV TW TZ UA UG UM US UY UZ VA VC VE "
    "VG VI VN VU WF WS YE YT ZA ZM ZW "
)
_EU = "AT BE BG CY CZ DE DK EE ES FI FR GR HR HU IE IT LT LU LV MT NL PL PT RO SE SI SK"
_COUNTRIES = frozenset(_CODES.split())
_MISTAKES = {"UK": "GB", "EL": "GR", "USA": "US", "RUS": "RU", "РФ": "RU"}

DEFAULT_REGIONS: Mapping[str, frozenset[str]] = MappingProxyType(
    {
        "eu": frozenset(_EU.split()),
        "eea": frozenset({*_EU.split(), "IS", "LI", "NO"}),
        "eaeu": frozenset({"AM", "BY", "KG", "KZ", "RU"}),
        "north-america": frozenset({"CA", "MX", "US"}),
    }
)


def parse_country(text: str) -> str:
    code = text.strip().upper()
    if code not in _COUNTRIES:
        raise InvalidInputError(f"{text[:40]!r} is not a country code; {_hint(code)}")
    return code


def expand_regions(names: Iterable[str], regions: Mapping[str, Collection[str]]) -> frozenset[str]:
    """The countries of these regions and country codes. A region's name wins over a code."""
    by_name = {name.lower(): codes for name, codes in regions.items()}
    countries: set[str] = set()
    for name in names:
        tidy = name.strip()
        if tidy.lower() in by_name:
            # An empty set of countries would mean anywhere.
            if not by_name[tidy.lower()]:
                raise InvalidInputError(f"the region {tidy!r} has no countries; name another")
            countries.update(map(parse_country, by_name[tidy.lower()]))
        elif tidy.upper() in _COUNTRIES:
            countries.add(tidy.upper())
        else:
            known = f", or one of {', '.join(sorted(by_name))}" if by_name else ""
            raise InvalidInputError(f"{name[:40]!r} is not a region or country; {_hint(tidy.upper())}{known}")
    return frozenset(countries)


def _hint(code: str) -> str:
    return f"use {_MISTAKES[code]}" if code in _MISTAKES else "use two letters of ISO 3166, such as DE or KZ"
