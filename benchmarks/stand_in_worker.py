"""An entry point that adds no model family, but turns a Ray worker's pools into stand-ins."""

from stand_in_device import make_pools_sleep

make_pools_sleep()
FAMILIES = ()
