"""Destinations for `outbox.route`, one module for each broker."""

from sa_outbox.publishers.base import Publisher

__all__ = ["Publisher"]
