"""Configures libvips. Import it from here."""

import logging

import pyvips as pyvips

# The operation cache would keep the pixels of the last 100 files, none of which is read twice.
pyvips.cache_set_max(0)
# Its warnings describe defects of files, which the checks report.
logging.getLogger("pyvips").setLevel(logging.ERROR)
