"""The version of both distributions, `opserve` and `opserve-client`."""

VERSION = "0.1.0"
