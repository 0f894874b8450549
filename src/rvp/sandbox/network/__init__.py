"""A job's way to the internet, and to nothing else."""

from rvp.core.abuse import Abuse
from rvp.sandbox.network.job import Destination, JobNetwork
from rvp.sandbox.network.layout import RESOLV_CONF
from rvp.sandbox.network.uplink import Uplink

__all__ = ["RESOLV_CONF", "Abuse", "Destination", "JobNetwork", "Uplink"]
