"""Dispatch and combine between ranks."""

from epmoe.exchange.exchange import Exchange
from epmoe.exchange.results import Dispatched

__all__ = ["Dispatched", "Exchange"]
